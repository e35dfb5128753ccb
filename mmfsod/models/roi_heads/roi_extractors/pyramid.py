"""RoI features pooled from the pyramid."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfsod.ops.boxes import box_area, scale_boxes
from mmfsod.ops.roi_align import roi_align


@MODELS.register_module()
class PyramidRoIExtractor(nn.Module):
    """`SingleRoIExtractor` with RoIAlign, computed for all levels at once.

    Args:
        out_channels: The pyramid's channel count.
        featmap_strides: The strides of its levels, finest first.
        output_size: The side of the pooled map.
        sampling_ratio: Samples per bin side, or 0 for about one per location.
        num_levels: Pool from only this many of the finest levels. `FewShotRCNN` passes four by default.
        finest_scale: A RoI smaller than twice this size is pooled from the finest level, as in FPN.
        context: The factor by which each RoI is enlarged.
    """

    def __init__(
        self,
        out_channels: int,
        featmap_strides: Sequence[float],
        output_size: int = 7,
        sampling_ratio: int = 0,
        num_levels: int | None = None,
        finest_scale: float = 56,
        context: float = 1.0,
    ) -> None:
        super().__init__()
        self.out_channels, self.output_size = out_channels, output_size
        self.featmap_strides = featmap_strides[:num_levels]
        self.num_inputs = len(self.featmap_strides)
        self.sampling_ratio, self.finest_scale, self.context = sampling_ratio, finest_scale, context

    def forward(self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None) -> Tensor:
        """Pool (R, 5) `rois` to (R, out_channels, output_size, output_size)."""
        scale = box_area(rois[:, 1:]).clamp(min=0).sqrt()
        levels = torch.log2(scale / self.finest_scale + 1e-6).floor().clamp(0, self.num_inputs - 1).long()
        rois = torch.cat(
            [rois[:, :1], scale_boxes(rois[:, 1:], self.context * (roi_scale_factor or 1))], dim=1
        )
        maps = feats[: self.num_inputs]
        return roi_align(maps, self.featmap_strides, rois, levels, self.output_size, self.sampling_ratio)
