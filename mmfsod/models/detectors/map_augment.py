"""Augmentation of a frozen backbone's feature map, which needs no further backbone pass."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mmfsod.ops.boxes import clip_boxes

# The maximum factor by which the height is scaled up and the width down, or the reverse.
MAX_STRETCH = 1.15
# A box whose cropped side is at most this many locations is dropped.
MIN_SIDE = 0.4


def zoom_and_crop(map_: Tensor, boxes: Tensor, zoom: float, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """Randomly rescale a feature map, and crop it around a random box.

    Args:
        map_: (D, H, W).
        boxes: (N, 4), in feature map coordinates.
        zoom: The scale is log-uniform between 1 / `zoom` and `zoom`.
        window: The crop's side, in locations.

    Returns:
        The cropped map, the (N, 4) boxes on it, and an (N,) mask of the boxes that remain visible.
    """
    scale, stretch, box_fraction, *position = torch.rand(5).tolist()
    scale, stretch = zoom ** (2 * scale - 1), MAX_STRETCH ** (2 * stretch - 1)
    height = max(1, round(map_.shape[1] * scale * stretch))
    width = max(1, round(map_.shape[2] * scale / stretch))
    boxes = boxes * boxes.new_tensor([width / map_.shape[2], height / map_.shape[1]] * 2)
    map_ = F.interpolate(map_[None], (height, width), mode="bilinear")[0]

    center = [width / 2, height / 2]
    if len(boxes):
        center = boxes[int(box_fraction * len(boxes))].view(2, 2).mean(0).tolist()
    left, top = (
        int(min(max(coordinate - window * (0.15 + 0.7 * fraction), 0), max(side - window, 0)))
        for coordinate, fraction, side in zip(center, position, (width, height), strict=True)
    )
    map_ = map_[:, top : top + window, left : left + window]
    boxes = clip_boxes(boxes - boxes.new_tensor([left, top] * 2), boxes.new_tensor(map_.shape[:0:-1]))
    return map_, boxes, (boxes[:, 2:] - boxes[:, :2] > MIN_SIDE).all(1)
