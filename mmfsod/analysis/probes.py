"""Read a detector's intermediate outputs, one image at a time. Boxes are in original image pixels."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmfsod.analysis.statistics import Negatives
from mmfsod.data.records import Box, Record, boxes_to_xyxy
from mmfsod.data.training_set import build_inference_example, read_record_image
from mmfsod.data.value_ranges import ValueRanges
from mmfsod.evaluation.matching import MIN_IOU, pairwise_iou
from mmfsod.models.dense_heads.ternary_rpn_head import TernaryRPNHead
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.models.structures import FeatureMaps, Targets
from mmfsod.models.task_modules.offsets import compute_proposal_offsets
from mmfsod.models.task_modules.samplers import BatchedRandomSampler, HierarchicalSampler
from mmfsod.ops.boxes import to_rois
from mmfsod.progress import track_progress

SAMPLERS = {"random": BatchedRandomSampler, "hierarchical": HierarchicalSampler}


class ProbeResult(NamedTuple):
    """A model's proposals and RoI features for one image's ground-truth boxes, of any class."""

    gt_boxes: list[Box]
    proposals: np.ndarray  # (P, 4)
    offsets: np.ndarray  # (N, 4) of the RPN proposals that match a ground-truth box
    gt_indices: np.ndarray  # (N,) indices into `gt_boxes`
    embeddings: np.ndarray  # (len(gt_boxes), D)


def shuffle_records(records: Sequence[Record]) -> list[Record]:
    """Return `records` in a fixed random order, so that any prefix is a uniform sample."""
    return [records[index] for index in np.random.default_rng(0).permutation(len(records)).tolist()]


def sample_records(records: Sequence[Record], max_count: int, seconds: float, title: str) -> Iterator[Record]:
    """Yield up to `max_count` shuffled records, and stop after `seconds`, but not before the first."""
    deadline = time.monotonic() + seconds
    for record in track_progress(shuffle_records(records)[:max_count], title):
        yield record
        if time.monotonic() > deadline:
            return


class Probe:
    """Runs the modules of a detector separately.

    Args:
        model: The detector, in evaluation mode.
        test_size: The arguments of `ResizeTo`.
        value_ranges: The model's value ranges for images deeper than 8 bits.
    """

    def __init__(
        self, model: FewShotRCNN, test_size: dict[str, Any], value_ranges: ValueRanges | None = None
    ) -> None:
        self.model, self.test_size, self.value_ranges = model, test_size, value_ranges

    @torch.no_grad()
    def probe_image(self, record: Record) -> ProbeResult:
        """Compute the proposals, their offsets and the ground-truth boxes' embeddings for one image."""
        gt_boxes = [box for box in record.boxes if box.is_target]
        with self.model.autocast():
            maps, scale = self._extract_features(record)
            targets = _build_targets(gt_boxes, scale)
            proposals = self.model.rpn_head.propose(maps, self.model.test_cfg.rpn)
            candidates, _ = self.model.roi_head.add_matcher_proposals(maps, proposals, self.model.scorer)
            embeddings = self.model.roi_head.forward_rois(maps, to_rois(targets.boxes)[0]).embeddings.float()
        offsets, gt_indices = compute_proposal_offsets(proposals, targets, MIN_IOU)
        tensors = candidates.boxes[candidates.valid] / scale, offsets, gt_indices, embeddings[: len(gt_boxes)]
        return ProbeResult(gt_boxes, *map(_to_numpy, tensors))

    @torch.no_grad()
    def sample_negatives(self, record: Record, withheld: Sequence[Box]) -> dict[str, Negatives]:
        """Sample negative anchors with each of `SAMPLERS`.

        Args:
            record: The image, with the labels that training used.
            withheld: The image's other objects, used only for `Negatives.overlaps`.

        Returns:
            The anchors by sampler name.
        """
        head, cfg, sampled = self.model.rpn_head, self.model.train_cfg.rpn.get("sampler") or {}, {}
        with self.model.autocast():
            maps, scale = self._extract_features(record)
            targets = _build_targets([box for box in record.boxes if not box.crowd], scale)
            for name, sampler in SAMPLERS.items():
                anchors = head.sample_anchors(
                    maps, targets, sampler(cfg.get("num", 256), cfg.get("pos_fraction", 0.5))
                )
                rois, levels = anchors.rois[~anchors.positive], anchors.level[~anchors.positive]
                confidence, labels = self._score_negatives(maps, rois)
                boxes = _to_numpy(rois[:, 1:] / scale)
                overlaps = pairwise_iou(boxes, boxes_to_xyxy(withheld))
                sampled[name] = Negatives(
                    boxes, _to_numpy(levels), _to_numpy(confidence), _to_numpy(labels), overlaps
                )
        return sampled

    def compute_grad_cams(self, record: Record) -> list[tuple[np.ndarray, tuple[float, float]]]:
        """Return each level's (H, W) Grad-CAM and the image width and height that it spans, with padding."""
        head, cams = self.model.rpn_head, []
        with torch.no_grad(), self.model.autocast():
            maps, scale = self._extract_features(record)
        for level, stride in zip(maps.pyramid, self.model.layout.pyramid_strides, strict=True):
            hidden = head.rpn_conv(level.float()).relu().detach().requires_grad_()
            logits = head.rpn_cls(hidden).permute(0, 2, 3, 1).reshape(-1, head.cls_out_channels)
            scores = head.objectness(logits)
            cam = compute_grad_cam(hidden, scores.topk(max(1, len(scores) // 20)).values.sum())
            span = cam.shape[1] * stride / float(scale[0]), cam.shape[0] * stride / float(scale[1])
            cams.append((_to_numpy(cam), span))
        return cams

    def _score_negatives(self, maps: FeatureMaps, rois: Tensor) -> tuple[Tensor, Tensor]:
        head, classify = self.model.rpn_head, self.model.classify_rois
        if isinstance(head, TernaryRPNHead):
            scores, labels = head.score_potential(maps, rois, classify)
            return scores.clamp(min=0), labels
        return classify(maps, rois)[:, :-1].max(1)

    def _extract_features(self, record: Record) -> tuple[FeatureMaps, Tensor]:
        image = read_record_image(record._replace(value_ranges=self.value_ranges))
        example = build_inference_example(image, self.test_size)
        scale = self.model.mean.new_tensor(example.sample.scale_factor).repeat(2)
        return self.model.extract_feat([example.image]), scale


def compute_grad_cam(features: Tensor, score: Tensor) -> Tensor:
    """Compute the (H, W) Grad-CAM of the scalar `score` for (1, C, H, W) `features`, scaled to [0, 1]."""
    (gradient,) = torch.autograd.grad(score, features)
    cam = (gradient.mean((2, 3), keepdim=True) * features.detach()).sum(1)[0].relu()
    return cam / cam.max().clamp(min=1e-12)


def _build_targets(boxes: Sequence[Box], scale: Tensor) -> Targets:
    """Build targets whose labels are the box indices, with one padding box so that they are never empty."""
    padded = scale.new_tensor(np.concatenate([boxes_to_xyxy(boxes), [[0, 0, 1, 1]]])) * scale
    index = torch.arange(len(padded), device=scale.device)
    return Targets(padded[None], index[None], index[None] < len(boxes))


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
