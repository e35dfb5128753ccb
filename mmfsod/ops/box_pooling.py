"""Box pooling on one small feature map, as matrix products. Boxes are (N, 4), in feature map coordinates."""

import torch
from torch import Tensor

# The triangular filter of `pool_box_means` reaches 0 at this distance from the center, in box sides.
MEAN_RADIUS = 0.6


def compute_bin_weights(
    boxes: Tensor, bins: int, height: int, width: int, radius: float = 1
) -> tuple[Tensor, Tensor]:
    """Compute separable triangular filters that pool each box into `bins` x `bins` values.

    Args:
        radius: The filter's half-width, in bins.

    Returns:
        (N, bins, height) and (N, bins, width) weights. Each filter sums to 1, or to 0 if its center is
        outside the map.
    """

    def compute_axis_weights(start: Tensor, end: Tensor, length: int) -> Tensor:
        step = ((end - start) / bins)[:, None, None]
        centers = start[:, None, None] + step * (torch.arange(bins, device=boxes.device)[:, None] + 0.5)
        distance = (torch.arange(length, device=boxes.device) + 0.5 - centers).abs()
        weights = (1 - distance / (step * radius).clamp(min=1)).clamp(min=0)
        return weights / weights.sum(2, keepdim=True).clamp(min=1e-3) * ((centers >= 0) & (centers <= length))

    x1, y1, x2, y2 = boxes.unbind(1)
    return compute_axis_weights(y1, y2, height), compute_axis_weights(x1, x2, width)


def pool_box_means(features: Tensor, boxes: Tensor) -> Tensor:
    """Return the center-weighted (N, D) mean of (H, W, D) `features` in each box."""
    rows, columns = compute_bin_weights(boxes, 1, features.shape[0], features.shape[1], MEAN_RADIUS)
    return ((rows.transpose(1, 2) * columns).flatten(1).to(features.dtype) @ features.flatten(0, 1)).float()
