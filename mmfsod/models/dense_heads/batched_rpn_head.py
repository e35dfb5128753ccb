"""MMDetection's RPN, computed for a whole batch and with gradients only where the loss needs them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from mmfsod.errors import UserError
from mmfsod.models.config_utils import validate_box_coder, validate_section
from mmfsod.models.structures import FeatureMaps, Proposals, Targets, rescale_boxes
from mmfsod.models.task_modules.sampling import assign_and_sample, complete_train_cfg, compute_label_weights
from mmfsod.ops.boxes import batched_gather, clip_boxes
from mmfsod.ops.nms import nms_per_image
from mmfsod.ops.roi_align import flatten_levels, get_level_geometry

Classifier = Callable[..., Tensor] | None
"""`FewShotRCNN.classify_rois`. Stock detectors pass none."""

# With more sampled anchors per image, their windows take more memory than a dense convolution.
MAX_SPARSE_ANCHORS = 8192


class SampledAnchors(NamedTuple):
    """The S sampled anchors of a whole batch, one row each."""

    rois: Tensor  # (S, 5) image index and box
    level: Tensor
    location: Tensor  # y * width + x in its level
    prior_index: Tensor  # The index among the location's base anchors.
    positive: Tensor
    iou: Tensor
    target_boxes: Tensor  # (S, 4)
    label_weights: Tensor
    avg_factor: int


@MODELS.register_module()
class BatchedRPNHead(RPNHead):
    """An `RPNHead` that evaluates its loss only at the sampled anchors.

    Subclasses override `objectness` and `objectness_loss`. The `*_by_feat` methods are not called.

    Args:
        in_channels: The pyramid's channel count.
        feat_channels: The hidden layer's channel count, by default `in_channels`.
        train_cfg: The model's `train_cfg.rpn`.
        **kwargs: The other arguments of `RPNHead`.
    """

    def __init__(
        self, in_channels: int, feat_channels: int | None = None, train_cfg: Any = None, **kwargs: Any
    ) -> None:
        validate_section(train_cfg, "train_cfg.rpn", self)
        validate_section(kwargs.get("test_cfg"), "test_cfg.rpn", self)
        train_cfg = train_cfg and ConfigDict(complete_train_cfg(train_cfg, type(self)))
        super().__init__(
            in_channels, feat_channels=feat_channels or in_channels, train_cfg=train_cfg, **kwargs
        )
        validate_box_coder(self.bbox_coder, "model.rpn_head")
        self._cached_anchors: tuple[object, list[Tensor]] = None, []

    def loss(
        self, x: Sequence[Tensor], batch_data_samples: Sequence[DetDataSample], classify: Classifier = None
    ) -> dict[str, Tensor]:
        """Compute the losses. `classify` is passed on to `objectness_loss`."""
        maps = FeatureMaps.from_inputs(x, batch_data_samples)
        anchors = self.sample_anchors(maps, Targets.from_samples(batch_data_samples, maps[0].device))
        hidden, logits, predictions = self.forward_sampled(maps, anchors)
        weights = anchors.positive[:, None].expand_as(predictions).float()
        if self.reg_decoded_bbox:
            predictions, targets = (
                self.bbox_coder.decode(anchors.rois[:, 1:], predictions),
                anchors.target_boxes,
            )
        else:
            targets = self.bbox_coder.encode(anchors.rois[:, 1:], anchors.target_boxes) * weights
        return {
            **self.objectness_loss(logits, hidden, anchors, maps, classify),
            "loss_rpn_bbox": self.loss_bbox(predictions, targets, weights, avg_factor=anchors.avg_factor),
        }

    def predict(
        self, x: Sequence[Tensor], batch_data_samples: Sequence[DetDataSample], rescale: bool = False
    ) -> list[InstanceData]:
        """Return each image's proposals under `test_cfg`, in the original image's pixels if `rescale`."""
        results = self.propose(FeatureMaps.from_inputs(x, batch_data_samples), self.test_cfg).to_instances()
        if rescale:
            for result, sample in zip(results, batch_data_samples, strict=True):
                result.bboxes = rescale_boxes(result.bboxes, sample)
        return results

    def loss_and_predict(
        self,
        x: Sequence[Tensor],
        batch_data_samples: Sequence[DetDataSample],
        proposal_cfg: Any = None,
        classify: Classifier = None,
    ) -> tuple[dict[str, Tensor], list[InstanceData]]:
        """Return the losses, and each image's proposals under `proposal_cfg`."""
        validate_section(proposal_cfg, "train_cfg.rpn_proposal", self)
        maps = FeatureMaps.from_inputs(x, batch_data_samples)
        proposals = self.propose(maps, proposal_cfg or self.test_cfg).to_instances()
        return self.loss(maps, batch_data_samples, classify), proposals

    def objectness(self, logits: Tensor) -> Tensor:
        """Map (..., logits per anchor) to the (...) scores that rank proposals."""
        return logits[..., 0] if self.cls_out_channels != 2 else logits[..., 0] - logits[..., 1]

    def convert_to_probability(self, scores: Tensor) -> Tensor:
        """Map scores from `objectness` monotonically to [0, 1]."""
        return scores.sigmoid()

    def select_topk(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the (B, count) scores and indices of a level's NMS candidates, from (B, A, ...) logits."""
        return self.objectness(logits).topk(count, dim=1)

    def objectness_loss(
        self, logits: Tensor, hidden: Tensor, anchors: SampledAnchors, maps: FeatureMaps, classify: Classifier
    ) -> dict[str, Tensor]:
        """Compute the classification losses from the sampled anchors' (S, ...) logits and hidden features."""
        labels = (~anchors.positive).long()  # MMDetection's label for the one foreground class is 0.
        return {
            "loss_rpn_cls": self.loss_cls(
                logits, labels, anchors.label_weights, avg_factor=anchors.avg_factor
            )
        }

    def get_level_anchors(self, maps: FeatureMaps) -> list[Tensor]:
        """Return each level's (A, 4) anchors. They are cached, since generating them synchronizes a GPU."""
        sizes, device = [level.shape[2:] for level in maps], maps[0].device
        key = None if torch.jit.is_tracing() else (sizes, device, torch.is_inference_mode_enabled())
        cached_key, anchors = self._cached_anchors
        if key is None or key != cached_key:
            anchors = self.prior_generator.grid_priors(sizes, device=device)
            self._cached_anchors = key, anchors
        return anchors

    def sample_anchors(self, maps: FeatureMaps, targets: Targets, sampler: Any = None) -> SampledAnchors:
        """Assign the anchors and sample them, by default with the head's sampler."""
        levels = self.get_level_anchors(maps)
        level_sizes, anchors = [len(level) for level in levels], torch.cat(levels)
        sizes = maps.image_sizes[:, None]
        valid = ((anchors[:, :2] + anchors[:, 2:]) / 2 < sizes).all(2)
        if (border := self.train_cfg.allowed_border) >= 0:
            valid &= ((anchors[:, :2] >= -border) & (anchors[:, 2:] < sizes + border)).all(2)
            if not valid.any():
                raise UserError(f"No anchor fits the images with allowed_border={border}. Set it to -1.")
        targets = targets._replace(labels=torch.zeros_like(targets.labels))
        sampled = assign_and_sample(
            self.assigner, sampler or self.sampler, anchors[None], valid, targets, level_sizes
        )
        starts = sampled.box.new_tensor([0, *level_sizes[:-1]]).cumsum(0)
        level = torch.bucketize(sampled.box, starts, right=True) - 1
        return SampledAnchors(
            rois=torch.cat([sampled.image[:, None], anchors[sampled.box]], dim=1),
            level=level,
            location=(sampled.box - starts[level]) // self.num_base_priors,
            prior_index=sampled.box % self.num_base_priors,
            positive=sampled.positive,
            iou=sampled.iou,
            target_boxes=targets.boxes[sampled.image, sampled.target],
            label_weights=compute_label_weights(sampled.positive, self.train_cfg),
            avg_factor=sampled.avg_factor,
        )

    def forward_sampled(self, maps: FeatureMaps, anchors: SampledAnchors) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (S, ...) hidden features, logits and deltas that `forward` gives at the sampled anchors.

        Convolving only their 3 x 3 windows avoids a backward pass over the whole pyramid.
        """
        height, width, first_row = get_level_geometry(maps)[anchors.level, :, None].unbind(1)
        window = torch.arange(9, device=height.device)
        y = anchors.location[:, None] // width + window // 3 - 1
        x = anchors.location[:, None] % width + window % 3 - 1
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        row = (first_row + (anchors.rois[:, :1].long() * height + y) * width + x) * inside
        if self.num_convs > 1 or len(row) > MAX_SPARSE_ANCHORS * len(maps[0]):
            hidden = F.embedding(row[:, 4], flatten_levels([self.rpn_conv(level) for level in maps])).relu()
        else:
            windows = F.embedding(row, flatten_levels(maps)) * inside[..., None]
            kernel = self.rpn_conv.weight.permute(0, 2, 3, 1).flatten(1)
            hidden = F.linear(windows.flatten(1), kernel, self.rpn_conv.bias).relu()
        logits, deltas = (
            batched_gather(
                F.linear(hidden, conv.weight.flatten(1), conv.bias).unflatten(1, (self.num_base_priors, -1)),
                anchors.prior_index[:, None],
            )[:, 0].float()
            for conv in (self.rpn_cls, self.rpn_reg)
        )
        return hidden, logits, deltas

    @torch.no_grad()
    def propose(self, maps: FeatureMaps, cfg: Any) -> Proposals:
        """Return the padded proposals under `cfg`, which is `test_cfg.rpn` or `train_cfg.rpn_proposal`."""
        candidates = []
        for level, (map_, anchors) in enumerate(zip(maps, self.get_level_anchors(maps), strict=True)):
            logits, deltas = (
                output.permute(0, 2, 3, 1).reshape(map_.shape[0], anchors.shape[0], -1)
                for output in self.forward_single(map_)
            )
            count = anchors.shape[0]
            if cfg.get("nms_pre", -1) > 0:
                count = torch.sym_min(cfg.nms_pre, count)  # `min` would not be exported.
            scores, indices = self.select_topk(logits.float(), count)
            groups = torch.full_like(indices, level)
            candidates.append((scores, anchors[indices], batched_gather(deltas, indices).float(), groups))
        scores, anchors, deltas, groups = (torch.cat(field, dim=1) for field in zip(*candidates, strict=True))
        boxes = self.bbox_coder.decode(anchors.flatten(0, 1), deltas.flatten(0, 1)).view_as(anchors)
        boxes = clip_boxes(boxes, maps.image_sizes[:, None])
        is_large = (boxes[..., 2:] - boxes[..., :2] > cfg.get("min_bbox_size", -1)).all(2)
        # Hard NMS ranks by the raw scores, since probabilities saturate to ties.
        is_soft = cfg.nms.get("type") == "soft_nms"
        scores = self.convert_to_probability(scores) if is_soft else scores
        scores = scores.masked_fill(~is_large, -torch.inf)
        index, scores = nms_per_image(boxes, scores, groups, cfg.nms, cfg.max_per_img)
        scores = scores if is_soft else self.convert_to_probability(scores)
        return Proposals(batched_gather(boxes, index), batched_gather(is_large, index) & (index >= 0), scores)
