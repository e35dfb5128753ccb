"""Zero padding of images and feature maps, on the right and at the bottom."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def pad_and_stack(maps: Sequence[Tensor], divisor: int = 1) -> Tensor:
    """Stack (C, H, W) maps into a channels-last batch whose sides are multiples of `divisor`."""
    largest = (max(map_.shape[axis] for map_ in maps) for axis in (1, 2))
    height, width = ((side + divisor - 1) // divisor * divisor for side in largest)
    padded = [F.pad(m.permute(1, 2, 0), (0, 0, 0, width - m.shape[2], 0, height - m.shape[1])) for m in maps]
    return torch.stack(padded).permute(0, 3, 1, 2)


def pad_to_multiple(batch: Tensor, divisor: int) -> Tensor:
    """Pad a (B, C, H, W) batch so that its sides are multiples of `divisor`."""
    bottom, right = (-side % divisor for side in batch.shape[2:])
    return F.pad(batch, (0, right, 0, bottom)) if bottom or right else batch
