"""Aligned RoIAlign over the levels of a pyramid.

Each output bin is a weighted sum of a small window of locations. On a CPU, all bins of all levels are
therefore one sparse matrix product, and the backward pass is the product with the transposed matrix.

Shapes: R boxes, S bins per side, C channels.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F


def roi_align(
    maps: Sequence[Tensor],
    strides: Sequence[float],
    rois: Tensor,
    levels: Tensor,
    size: int,
    sampling_ratio: int = 0,
) -> Tensor:
    """Pool each RoI from its pyramid level.

    Args:
        maps: One (B, C, H, W) map per level.
        rois: (R, 5) image index, x1, y1, x2, y2.
        levels: (R,) indices into `maps` and `strides`.
        sampling_ratio: Samples per bin side. 0 takes about one per location, as in torchvision.

    Returns:
        (R, C, size, size) features.
    """
    # ONNX has torchvision's operation.
    is_sparse = rois.is_cpu and len(rois) and not torch.jit.is_tracing()
    pool = sparse_roi_align if is_sparse else torchvision_roi_align
    return pool(maps, strides, rois, levels, size, sampling_ratio)


def torchvision_roi_align(
    maps: Sequence[Tensor], strides: Sequence[float], rois: Tensor, levels: Tensor, size: int, ratio: int
) -> Tensor:
    pooled = maps[0].new_zeros(rois.shape[0], maps[0].shape[1], size, size)
    for level, (map_, stride) in enumerate(zip(maps, strides, strict=True)):
        indices = torch.where(levels == level)[0]
        bins = torchvision.ops.roi_align(map_.float(), rois[indices], size, 1 / stride, ratio, aligned=True)
        pooled[indices] = bins.to(pooled.dtype)
    return pooled


def sparse_roi_align(
    maps: Sequence[Tensor], strides: Sequence[float], rois: Tensor, levels: Tensor, size: int, ratio: int
) -> Tensor:
    features = flatten_levels(maps)
    height, width, first_row = get_level_geometry(maps)[levels].unbind(1)
    boxes = rois[:, 1:] * rois.new_tensor([1 / stride for stride in strides])[levels, None] - 0.5
    top, rows, y_weights = _compute_axis_windows(boxes[:, 1], boxes[:, 3], height, size, ratio)
    left, columns, x_weights = _compute_axis_windows(boxes[:, 0], boxes[:, 2], width, size, ratio)

    # A bin's window is `rows` runs of `columns` adjacent locations. List the runs, then their locations.
    bin_, row = _enumerate_groups(rows[:, :, None].expand(-1, -1, size).flatten())
    box, y_bin = bin_ // size**2, bin_ // size
    x_bin = box * size + bin_ % size
    image_top = first_row + rois[:, 0].long() * height * width
    run_start = image_top[box] + (top.flatten()[y_bin] + row) * width[box] + left.flatten()[x_bin]
    run_weight = y_weights.flatten(0, 1)[y_bin, row]
    run, column = _enumerate_groups(columns.flatten()[x_bin])
    location = run_start.index_select(0, run) + column
    x_weight = x_weights.take((x_bin * x_weights.shape[2]).index_select(0, run) + column)
    weight = (run_weight.index_select(0, run) * x_weight).to(features.dtype)

    pooled = _SparseProduct.apply(features, location, weight, (rows[:, :, None] * columns[:, None]).flatten())
    return pooled.view(len(rois), size, size, -1).permute(0, 3, 1, 2)


def flatten_levels(maps: Sequence[Tensor]) -> Tensor:
    """Return all locations as the rows of one matrix, ordered by level, image, y and x."""
    rows = [map_.permute(0, 2, 3, 1).reshape(-1, map_.shape[1]) for map_ in maps]
    return torch.cat(rows) if len(rows) > 1 else rows[0]


def get_level_geometry(maps: Sequence[Tensor]) -> Tensor:
    """Return (levels, 3): each level's height, width, and first row in `flatten_levels`."""
    geometry, first_row = [], 0
    for images, _, height, width in (map_.shape for map_ in maps):
        geometry.append((height, width, first_row))
        first_row += images * height * width
    return torch.tensor(geometry, device=maps[0].device)


def _compute_axis_windows(
    start: Tensor, end: Tensor, lengths: Tensor, size: int, ratio: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return, along one axis, each bin's first location (R, S), location count (R, S) and weights."""
    step = ((end - start) / size)[:, None, None]
    samples = torch.full_like(step, ratio) if ratio else step.ceil()
    sample = torch.arange(max(int(samples.max()), 1))
    # In torchvision's order of operations, so that a sample on the map's very edge falls on the same side.
    within_bin = (torch.minimum(sample, samples - 1) + 0.5) * step / samples.clamp(min=1)
    position = start[:, None, None] + step * torch.arange(size)[:, None] + within_bin
    last = (lengths - 1)[:, None, None]
    sample_weight = ((sample < samples) & (position >= -1) & (position <= last + 1)) / samples.clamp(min=1)
    position = torch.minimum(position.clamp(min=0), last)
    low = position.long()
    high, fraction = torch.minimum(low + 1, last), position - low
    first = low.amin(2, keepdim=True)
    count = high.amax(2) - first[..., 0] + 1
    weights = position.new_zeros(len(start), size, int(count.max()))
    weights.scatter_add_(2, low - first, sample_weight * (1 - fraction))
    weights.scatter_add_(2, high - first, sample_weight * fraction)
    return first[..., 0], count, weights


def _enumerate_groups(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For groups of the sizes `counts`, return each element's group and its index within that group."""
    group = torch.repeat_interleave(counts)
    return group, torch.arange(len(group)) - (counts.cumsum(0) - counts).index_select(0, group)


class _SparseProduct(torch.autograd.Function):
    """`embedding_bag` both ways, since its own backward pass is many times slower than its forward."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, location: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(location, weight, counts)
        ctx.location_count = len(features)
        return _sum_weighted_rows(features, location, weight, counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        location, weight, counts = ctx.saved_tensors
        order = location.int().argsort(stable=True)
        bin_ = torch.repeat_interleave(counts).index_select(0, order)
        use_counts = torch.bincount(location, minlength=ctx.location_count)
        return _sum_weighted_rows(gradient, bin_, weight.index_select(0, order), use_counts), None, None, None


def _sum_weighted_rows(table: Tensor, index: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    offsets = counts.cumsum(0) - counts
    return F.embedding_bag(index, table.detach().contiguous(), offsets, mode="sum", per_sample_weights=weight)
