"""A lightweight feature pyramid over one frozen feature map."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from mmfsod.models.structures import FeatureMaps

# (dy, dx) offsets. The four opposite directions are computed at a neighbor, within the receptive field.
DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))
# These normalize the cosines of nearby locations to about zero mean and unit range.
TYPICAL_COSINE, COSINE_GAIN = 0.7, 8


def compute_neighbor_similarity(map_: Tensor, distances: Sequence[int]) -> Tensor:
    """Compute each location's cosine similarity to its neighbors in four directions.

    Args:
        map_: (B, C, H, W).

    Returns:
        (B, 4 * len(distances), H, W), with 0 where the neighbor is outside the map.
    """
    features, radius = F.normalize(map_.permute(0, 2, 3, 1), dim=3).to(map_.dtype), max(distances)
    padded, (height, width) = F.pad(features, (0, 0, radius, radius, 0, radius)), features.shape[1:3]
    offsets = ((down * step, radius + right * step) for step in distances for down, right in DIRECTIONS)
    cosines = [(features * padded[:, y : y + height, x : x + width]).sum(3) for y, x in offsets]
    return torch.stack(cosines, dim=3).permute(0, 3, 1, 2)


@MODELS.register_module()
class DilatedPyramid(nn.Module):
    """Residual dilated convolutions at the backbone's stride, average-pooled to the coarser levels.

    Args:
        in_channels: The backbone's channel counts. Only its last map is used.
        dilations: One residual block for each entry.
        num_outs: The number of levels.
        neighbours: Distances at which each location's cosine similarity to its neighbors is an extra input.
            It marks object boundaries for any class, and a convolution cannot compute it.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int = 128,
        dilations: Sequence[int] = (1, 2, 4, 8, 1),
        num_outs: int = 3,
        neighbours: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.stride_factors = [2**level for level in range(num_outs)]
        self.reduce = nn.Conv2d(in_channels[-1], out_channels, 1)
        self.neighbours = neighbours
        if neighbours:
            self.edges = nn.Conv2d(len(DIRECTIONS) * len(neighbours), out_channels, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                LayerNorm2d(out_channels),
                nn.Conv2d(out_channels, out_channels, 3, padding=dilation, dilation=dilation),
                nn.GELU(),
            )
            for dilation in dilations
        )
        self.norm = LayerNorm2d(out_channels)

    def forward(self, maps: Sequence[Tensor]) -> FeatureMaps:
        features = self.reduce(maps[-1])
        if self.neighbours:
            cosines = compute_neighbor_similarity(maps[-1], self.neighbours)
            features = features + self.edges(COSINE_GAIN * (cosines - TYPICAL_COSINE))
        for block in self.blocks:
            features = features + block(features)
        levels = [self.norm(features).to(features.dtype)]
        for _ in self.stride_factors[1:]:
            levels.append(F.avg_pool2d(levels[-1], 2, ceil_mode=True))
        return FeatureMaps(levels, backbone=maps[-1])
