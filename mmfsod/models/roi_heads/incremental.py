"""Detections of a model whose classes were added in several increments.

Each increment's classes are scored and selected without the classes added later, so they have the detections
of the model that the increment produced. Later increments then only lower scores or remove detections.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmfsod.models.roi_heads.postprocess import select_detections
from mmfsod.ops.boxes import iou


def select_incremental_detections(
    increments: Sequence[tuple[Tensor, Tensor]], cfg: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Select one image's detections.

    Args:
        increments: For each increment, oldest first, the (P, C, 4) boxes and (P, C) scores of the C classes
            that existed after it.
        cfg: The model's `test_cfg.rcnn`.

    Returns:
        (N, 4) boxes, (N,) scores and (N,) labels, by descending score.
    """
    boxes, scores, labels = select_detections(*increments[0], cfg)
    for (_, previous_scores), (joint_boxes, joint_scores) in pairwise(increments):
        old_count = int(previous_scores.shape[1])
        new_boxes, new_scores, new_labels = select_detections(
            joint_boxes[:, old_count:], joint_scores[:, old_count:], cfg
        )
        # The proposal behind each old detection, and its scores now that the new classes compete for it.
        proposal_iou, proposal_indices = iou(joint_boxes[:, labels], boxes[None]).max(0)
        rescored = joint_scores[proposal_indices, labels]
        overlapping_scores = (iou(boxes[:, None], new_boxes[None]) > cfg.nms.iou_threshold) * new_scores
        is_reassigned = (
            (proposal_iou > cfg.nms.iou_threshold)
            & (joint_scores[:, old_count:].amax(1)[proposal_indices] > rescored)
            & (F.pad(overlapping_scores, (0, 1)).amax(1) > rescored)
        )
        scores = torch.where(is_reassigned, torch.minimum(scores, rescored), scores)
        scores, order = torch.cat([scores, new_scores]).sort(descending=True)
        if cfg.max_per_img > 0:
            scores, order = scores[: cfg.max_per_img], order[: cfg.max_per_img]
        boxes, labels = (
            torch.cat([boxes, new_boxes])[order],
            torch.cat([labels, new_labels + old_count])[order],
        )
    return boxes, scores, labels
