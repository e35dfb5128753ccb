"""Proposal distribution calibration (PDC, Eq. 3 to 10)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor

from mmfsod.errors import UserError
from mmfsod.models.roi_heads.batched import BatchedRoIHead
from mmfsod.models.structures import BoxOutputs, FeatureMaps, RoISet, Targets
from mmfsod.models.task_modules.offsets import OffsetSampler
from mmfsod.ops.boxes import iou

CONTRAST_SETS = ("sampled", "proposals", "both")


@MODELS.register_module()
class PDCRoIHead(BatchedRoIHead):
    """Also trains the box head on boxes sampled around the ground truth. Inference is unchanged.

    Args:
        sampling: The arguments of `OffsetSampler`. Without `std` or `half_width`, the head needs
            `set_offset_statistics`.
        loss_weight: The paper's lambda.
        cls_weight: The factor of the sampled boxes' classification loss, for the paper's Table I.
        reg_weight: The factor of their regression loss.
        sampled_contrast: The contrastive head of Eq. 5.
        contrast_on: Its RoIs: "sampled", "proposals" or "both".
        **settings: The arguments of `BatchedRoIHead`.
    """

    argument_keys = dict(sampling=OffsetSampler)

    def __init__(
        self,
        sampling: dict[str, Any] | None = None,
        loss_weight: float = 0.1,
        cls_weight: float = 1.0,
        reg_weight: float = 1.0,
        sampled_contrast: dict[str, Any] | None = None,
        contrast_on: str = "sampled",
        **settings: Any,
    ) -> None:
        if contrast_on not in CONTRAST_SETS:
            raise UserError(f"contrast_on is {contrast_on!r}; choose one of {', '.join(CONTRAST_SETS)}.")
        super().__init__(**settings)
        self.offset_sampler = OffsetSampler(**sampling or {})
        self.loss_weight, self.cls_weight, self.reg_weight = loss_weight, cls_weight, reg_weight
        self.sampled_contrast = self.build_on_embeddings(sampled_contrast, "sampled_contrast")
        self.contrast_on = contrast_on

    @property
    def needs_offset_statistics(self) -> bool:
        """Whether `sampling` leaves the distribution to be measured."""
        return self.offset_sampler.std is None and self.offset_sampler.half_width is None

    def set_offset_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Use the measured distribution of the four proposal offsets. A configured `mean` is kept."""
        self.offset_sampler.mean, self.offset_sampler.std = self.offset_sampler.mean or mean, std

    def sample_calibrated_rois(self, targets: Targets) -> RoISet:
        """The set P_S of Eq. 3. Each box keeps the label of its source."""
        gt_indices = targets.valid.nonzero(as_tuple=True)
        boxes = self.offset_sampler(targets.boxes[gt_indices]).flatten(0, 1)
        image, labels, sources = (
            field.repeat_interleave(self.offset_sampler.per_box, dim=0)
            for field in (gt_indices[0], targets.labels[gt_indices], targets.boxes[gt_indices])
        )
        return RoISet(torch.cat([image[:, None], boxes], dim=1), labels, sources, iou(boxes, sources))

    def compute_losses(self, maps: FeatureMaps, sampled: RoISet, targets: Targets) -> dict[str, Tensor]:
        """Eq. 10. Both sets go through the head in one pass, and each loss is a mean over one set."""
        calibrated, count = self.sample_calibrated_rois(targets), len(sampled.rois)
        outputs = self.forward_rois(maps, torch.cat([sampled.rois, calibrated.rois]))
        proposal_outputs = BoxOutputs(*(field[:count] for field in outputs))
        calibrated_outputs = BoxOutputs(*(field[count:] for field in outputs))

        box_losses = self.compute_box_loss(calibrated, calibrated_outputs)
        extra = {  # Eq. 7 to 9
            "loss_pdc_cls": self.cls_weight * box_losses["loss_cls"],
            "loss_pdc_bbox": self.reg_weight * box_losses["loss_bbox"],
        }
        counts = {}
        if self.sampled_contrast:
            labels, overlap = (
                torch.cat([sampled.labels, calibrated.labels]),
                torch.cat([sampled.iou, calibrated.iou]),
            )
            rows = torch.where(labels < self.num_classes)[0]
            if self.contrast_on != "both":
                rows = rows[(rows >= count) == (self.contrast_on == "sampled")]
            contrast_set = outputs.embeddings[rows], labels[rows], overlap[rows]
            extra["loss_pdc_contrast"], counts["pdc_contrast_rows"] = self.sampled_contrast(*contrast_set)
        losses = self.proposal_loss(maps, sampled, proposal_outputs, targets)
        return losses | counts | {name: self.loss_weight * value for name, value in extra.items()}
