"""Non-maximum suppression within groups, such as classes or pyramid levels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import batched_nms

from mmfsod.compat.mmcv_ops import run_soft_nms
from mmfsod.errors import UserError
from mmfsod.ops.boxes import box_area, intersection

# Below this size, the overhead of another NMS call exceeds the saving.
MIN_CHUNK_SIZE = 2000
NO_LIMIT = 2**30


def grouped_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int) -> Tensor:
    """Run NMS within each group, and keep the top `limit` boxes.

    A box never suppresses one with a higher score, so large inputs are processed in chunks of descending
    score until `limit` boxes remain.

    Args:
        boxes: (N, 4).
        scores: (N,).
        groups: (N,) integers. Boxes of different groups do not suppress each other.

    Returns:
        At most `limit` indices, by descending score.
    """
    chunk_size = max(2 * limit, MIN_CHUNK_SIZE)
    if torch.jit.is_tracing() or len(boxes) <= chunk_size:
        return batched_nms(boxes, scores, groups, iou_threshold)[:limit]
    keep_indices = groups.new_zeros(0, dtype=torch.long)
    for chunk in scores.argsort(descending=True, stable=True).split(chunk_size):
        index = torch.cat([keep_indices, chunk])
        keep_indices = index[batched_nms(boxes[index], scores[index], groups[index], iou_threshold)]
        if len(keep_indices) >= limit:
            break
    return keep_indices[:limit]


def apply_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, cfg: Mapping[str, Any], limit: int
) -> tuple[Tensor, Tensor]:
    """Run the NMS that an MMDetection `nms` config describes.

    Args:
        boxes: (N, 4).
        scores: (N,). Soft-NMS needs probabilities.
        groups: (N,) integers, which `cfg["class_agnostic"]` disables.
        cfg: `iou_threshold`, and for the `type` "soft_nms" the arguments of `mmcv.ops.soft_nms`.
        limit: The maximum number of boxes, or -1 for no limit.

    Returns:
        The indices of the remaining boxes and their scores, by descending score.
    """
    groups = torch.zeros_like(groups) if cfg.get("class_agnostic") else groups
    limit = limit if limit > 0 else NO_LIMIT
    if cfg.get("type", "nms") == "nms":
        indices = grouped_nms(boxes, scores, groups, cfg["iou_threshold"], limit)
        return indices, scores[indices]
    if torch.jit.is_tracing():
        raise UserError("ONNX has no Soft-NMS operator. Export a model whose nms.type is 'nms'.")
    options = {key: value for key, value in cfg.items() if key not in ("type", "class_agnostic")}
    return run_soft_nms(boxes, scores, groups=groups, limit=limit, **options)


def nms_per_image(
    boxes: Tensor, scores: Tensor, groups: Tensor, cfg: Mapping[str, Any], limit: int
) -> tuple[Tensor, Tensor]:
    """Run `apply_nms` on each image. Returns (B, at most `limit`) indices and scores, padded with -1."""
    results = [apply_nms(*image, cfg, limit) for image in zip(boxes, scores, groups, strict=True)]
    indices, scores = (
        pad_sequence(list(field), batch_first=True, padding_value=-1) for field in zip(*results, strict=True)
    )
    return indices, scores


def compute_max_containment(boxes: Tensor, scores: Tensor, groups: Tensor) -> Tensor:
    """Return the largest fraction of each box's area inside a higher-scoring box of its group."""
    is_higher = (groups[:, None] == groups[None]) & (scores[:, None] < scores[None])
    containment = intersection(boxes[:, None], boxes[None]) / box_area(boxes)[:, None].clamp(min=1e-6)
    return torch.nn.functional.pad(containment * is_higher, (0, 1)).amax(1).clamp(max=1)
