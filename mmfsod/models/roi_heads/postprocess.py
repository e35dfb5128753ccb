"""From every proposal's class scores to an image's detections."""

from typing import Any

import torch
from torch import Tensor

from mmfsod.ops.nms import apply_nms, compute_max_containment


def select_detections(boxes: Tensor, scores: Tensor, cfg: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Select one image's detections by score threshold and per-class NMS.

    A box on a part of an object can survive NMS. `cfg.part_penalty` multiplies each score by that power of
    the fraction of its box outside the higher-scoring boxes of its class.

    Args:
        boxes: (P, C, 4).
        scores: (P, C).
        cfg: The model's `test_cfg.rcnn`.

    Returns:
        (N, 4) boxes, (N,) scores and (N,) labels, by descending score.
    """
    has_area = (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])
    proposal, labels = torch.where((scores > cfg.score_thr) & has_area)
    boxes, scores = boxes[proposal, labels], scores[proposal, labels]
    keep_indices, scores = apply_nms(boxes, scores, labels, cfg.nms, cfg.max_per_img)
    boxes, labels = boxes[keep_indices], labels[keep_indices]
    if cfg.get("part_penalty"):
        outside = (1 - compute_max_containment(boxes, scores, labels)).clamp(min=0.01)
        scores, order = (scores * outside**cfg.part_penalty).sort(descending=True)
        boxes, labels = boxes[order], labels[order]
    return boxes, scores, labels
