"""Cached RoI embeddings, for fine-tuning only the output layers as TFA does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models.roi_heads.bbox_heads import Shared2FCBBoxHead
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmfsod.models.caches.frozen_features import compute_image_key
from mmfsod.models.roi_heads.batched import BatchedRoIHead
from mmfsod.models.structures import BoxOutputs, Proposals, Targets
from mmfsod.ops.boxes import to_rois

CACHED_MODULES = {"backbone", "neck", "rpn_head", "roi_head.bbox_head.shared_fcs"}


class View(NamedTuple):
    """One augmented image's proposals, and the embedding of each RoI that a step may sample."""

    boxes: Tensor  # (P, 4)
    valid: Tensor  # (P,)
    proposal_embeddings: Tensor  # (P, D)
    gt_embeddings: Tensor  # (G, D)


class RoICache:
    """Holds up to `max_gb` of views in host memory. RoIs are still sampled at each step.

    Views recur in random order, so eviction would not raise the hit rate, and a full cache evicts nothing.
    """

    def __init__(self, max_gb: float) -> None:
        self.max_bytes = int(max_gb * 1e9)
        self.invalidate()

    def invalidate(self) -> None:
        """Drop all views, because the weights have changed."""
        self.free_bytes = self.max_bytes
        self.views: dict[str, View] = {}

    @staticmethod
    def supports_model(model: Any) -> bool:
        """Whether the losses of `model` depend only on its output layers and the cached embeddings."""
        head = model.roi_head
        if type(head) is not BatchedRoIHead or head.scorer or head.contrast or head.with_shared_head:
            return False
        return (
            type(head.bbox_head) is Shared2FCBBoxHead
            and CACHED_MODULES.issubset(model.frozen)
            and not model.map_augment
            and not any(parameter.requires_grad for parameter in head.bbox_roi_extractor.parameters())
            and getattr(head.bbox_sampler, "supports_batch", False)
        )

    def loss(
        self, model: Any, images: Sequence[Tensor], samples: Sequence[DetDataSample]
    ) -> dict[str, Tensor]:
        """Compute the losses of `model` from the cached embeddings of (3, H, W) RGB `images`."""
        device, head = model.device, model.roi_head
        views = [self._get_view(model, *example) for example in zip(images, samples, strict=True)]
        boxes, valid, proposal_embeddings, gt_embeddings = (
            pad_sequence([tensor.to(device, non_blocking=True) for tensor in field], batch_first=True)
            for field in zip(*views, strict=True)
        )
        sampled, indices = head.sample_with_indices(
            None, Proposals(boxes, valid), Targets.from_samples(samples, device)
        )
        embeddings = torch.cat([gt_embeddings, proposal_embeddings], dim=1)[indices]
        logits, deltas = head.bbox_head.fc_cls(embeddings), head.bbox_head.fc_reg(embeddings)
        return head.compute_box_loss(sampled, BoxOutputs(logits.float(), deltas.float(), embeddings))

    def _get_view(self, model: Any, image: Tensor, sample: DetDataSample) -> View:
        gt_boxes = Targets.from_samples([sample], torch.device("cpu")).boxes
        key = compute_image_key(image, f"{gt_boxes.tolist()} {model.device.type} {model.compute_dtype}")
        view = self.views.get(key)
        if view is None:
            view = _compute_view(model, image, gt_boxes)
            size = sum(tensor.nbytes for tensor in view)
            if size <= self.free_bytes:
                self.free_bytes -= size
                self.views[key] = view
        return view


@torch.no_grad()
def _compute_view(model: Any, image: Tensor, gt_boxes: Tensor) -> View:
    """Run the frozen modules on the image alone, so that no entry depends on a batch's padding."""
    maps = model.extract_feat([image])
    boxes, valid, _ = Proposals.from_instances(model.propose(maps, model.train_cfg.get("rpn_proposal")))
    rois = to_rois(torch.cat([boxes, gt_boxes.to(boxes.device)], dim=1))[0]
    embeddings = model.roi_head.forward_rois(maps, rois).embeddings.cpu()
    return View(boxes[0].cpu(), valid[0].cpu(), *embeddings.split([boxes.shape[1], gt_boxes.shape[1]]))
