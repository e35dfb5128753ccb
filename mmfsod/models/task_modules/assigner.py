"""Assignment of boxes to ground-truth boxes, for a whole batch at once."""

from typing import Any, NamedTuple

import torch
from mmdet.models.task_modules import BboxOverlaps2D, MaxIoUAssigner
from mmdet.registry import TASK_UTILS
from torch import Tensor

from mmfsod.models.structures import Targets
from mmfsod.ops.boxes import iou


class BatchedAssignResult(NamedTuple):
    """Each field is (B, N). A box that is neither positive nor negative is ignored."""

    target: Tensor  # The index of the assigned ground-truth box.
    iou: Tensor  # The highest IoU with any ground-truth box.
    positive: Tensor
    negative: Tensor


def compute_overlaps(boxes: Tensor, valid: Tensor, targets: Targets) -> Tensor:
    """Return the (B, G, N) IoUs of the ground truth with (B or 1, N, 4) `boxes`, and 0 for padding."""
    overlaps = iou(targets.boxes[:, :, None], boxes[:, None])
    return overlaps.mul_(targets.valid[:, :, None] & valid[:, None])


@TASK_UTILS.register_module()
class BatchedMaxIoUAssigner(MaxIoUAssigner):
    """`MaxIoUAssigner`, with a batched implementation for its default options."""

    @property
    def supports_batch(self) -> bool:
        """Whether `assign_batch` implements the options. Otherwise heads call `assign` on each image."""
        calculator: Any = self.iou_calculator
        return (
            type(self).assign is MaxIoUAssigner.assign
            and type(self).assign_wrt_overlaps is MaxIoUAssigner.assign_wrt_overlaps
            and type(calculator) is BboxOverlaps2D
            and calculator.dtype is None
            and isinstance(self.neg_iou_thr, int | float)
            and self.gt_max_assign_all
            and max(self.ignore_iof_thr, self.gpu_assign_thr) <= 0
            and self.perm_repeat_gt_cfg is None
        )

    @torch.no_grad()
    def assign_batch(self, boxes: Tensor, valid: Tensor, targets: Targets) -> BatchedAssignResult:
        """Assign (B or 1, N, 4) `boxes`. Those outside the (B, N) mask `valid` are ignored."""
        overlaps = compute_overlaps(boxes, valid, targets)
        max_iou, target = overlaps.max(dim=1)
        positive = (max_iou >= self.pos_iou_thr) & (max_iou > 0)
        if self.match_low_quality:
            gt_max_iou = overlaps.amax(dim=2, keepdim=True)
            is_best = (overlaps == gt_max_iou) & (gt_max_iou >= self.min_pos_iou) & (gt_max_iou > 0)
            # If a box is the best of two ground-truth boxes, the later one is assigned, as in MMDetection.
            numbers = torch.arange(1, overlaps.shape[1] + 1, device=boxes.device, dtype=torch.int32)
            gt_number = (is_best * numbers[:, None]).amax(dim=1)
            target = torch.where(gt_number > 0, gt_number - 1, target)
            positive |= gt_number > 0
        negative = valid & ~positive & (max_iou < self.neg_iou_thr)
        return BatchedAssignResult(target, max_iou, positive, negative)
