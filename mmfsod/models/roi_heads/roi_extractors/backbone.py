"""imTED's RoI features, pooled from the backbone's last map."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfsod.errors import UserError
from mmfsod.models.roi_heads.roi_extractors.pyramid import PyramidRoIExtractor
from mmfsod.models.structures import FeatureMaps
from mmfsod.ops.roi_align import roi_align


class Modulator(nn.Module):
    """imTED's multi-scale feature modulator: the pyramid's zero-initialized residual for a RoI."""

    def __init__(self, pool: PyramidRoIExtractor, out_channels: int) -> None:
        super().__init__()
        self.pool = pool
        self.lift = nn.Conv2d(pool.out_channels, out_channels, 1)
        self.gain = nn.Parameter(torch.zeros(out_channels))

    def forward(self, feats: Sequence[Tensor], rois: Tensor) -> Tensor:
        # Pooling is linear, so projecting the RoIs equals projecting the whole pyramid, which is larger.
        return self.lift(self.pool(feats, rois)) * self.gain[:, None, None]


@MODELS.register_module()
class BackboneRoIExtractor(nn.Module):
    """RoIAlign on the backbone's last map, which `FewShotRCNN` and mmfsod's necks attach to the pyramid.

    Args:
        out_channels: That map's channel count.
        featmap_strides: Its stride, as a list of one.
        output_size: The side of the pooled map.
        modulator: Add features from the pyramid, which otherwise serves only the RPN.
        pyramid_channels: The pyramid's channel count, for the modulator.
        pyramid_strides: The strides of its levels, for the modulator.
    """

    reads_backbone = True

    def __init__(
        self,
        out_channels: int,
        featmap_strides: Sequence[float],
        output_size: int = 7,
        modulator: bool = False,
        pyramid_channels: int = 256,
        pyramid_strides: Sequence[float] = (4, 8, 16, 32),
    ) -> None:
        super().__init__()
        if len(featmap_strides) != 1:
            raise UserError(f"BackboneRoIExtractor reads one map, but featmap_strides is {featmap_strides}.")
        self.out_channels, self.featmap_strides, self.output_size = out_channels, featmap_strides, output_size
        pool = PyramidRoIExtractor(pyramid_channels, pyramid_strides, output_size, num_levels=4)
        self.num_inputs, self.modulator = (
            pool.num_inputs,
            Modulator(pool, out_channels) if modulator else None,
        )

    def forward(self, feats: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Pool (R, 5) `rois` to (R, out_channels, output_size, output_size)."""
        map_, levels = (
            FeatureMaps.from_inputs(feats).backbone,
            rois.new_zeros(rois.shape[0], dtype=torch.long),
        )
        features = roi_align([map_], self.featmap_strides, rois, levels, self.output_size)
        return features + self.modulator(feats, rois) if self.modulator else features
