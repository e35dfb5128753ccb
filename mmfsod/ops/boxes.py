"""Box arithmetic over a padded batch. Boxes are (..., 4) as x1, y1, x2, y2."""

import torch
from torch import Tensor


def box_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection area of boxes whose leading dimensions broadcast."""
    width = torch.minimum(first[..., 2], second[..., 2]) - torch.maximum(first[..., 0], second[..., 0])
    height = torch.minimum(first[..., 3], second[..., 3]) - torch.maximum(first[..., 1], second[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of boxes whose leading dimensions broadcast. It is 0 for two empty boxes."""
    overlap = intersection(first, second)
    return overlap / (box_area(first) + box_area(second) - overlap).clamp(min=1e-6)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip boxes to `sizes`, which is (..., 2) width and height and broadcasts against them."""
    return torch.minimum(boxes.clamp(min=0), torch.cat([sizes, sizes], dim=-1))


def scale_boxes(boxes: Tensor, factor: float) -> Tensor:
    """Scale each box about its center."""
    margin = (boxes[..., 2:] - boxes[..., :2]) * ((factor - 1) / 2)
    return torch.cat([boxes[..., :2] - margin, boxes[..., 2:] + margin], dim=-1)


def batched_gather(values: Tensor, index: Tensor) -> Tensor:
    """Return the (B, N, ...) `values[b, index[b, n]]` for (B, M, ...) `values` and a (B, N) `index`."""
    return values[torch.arange(index.shape[0], device=index.device)[:, None], index]


def to_rois(boxes: Tensor) -> Tensor:
    """Convert (B, N, 4) boxes to (B, N, 5) RoIs, whose first column is the image index."""
    image = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype)
    return torch.cat([image[:, None, None].expand(-1, boxes.shape[1], 1), boxes], dim=-1)
