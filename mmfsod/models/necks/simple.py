"""imTED's pyramid over a plain ViT."""

from collections.abc import Sequence

from mmdet.models.necks import FPN
from mmdet.registry import MODELS
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from mmfsod.models.structures import FeatureMaps


@MODELS.register_module()
class SimplePyramid(FPN):
    """Five levels, each resampled from the backbone's last map, with no top-down path.

    Args:
        in_channels: The backbone's channel counts. Only its last map is used.
        freeze_resampling: Freeze the resampling layers, which imTED counts as part of the backbone.
    """

    stride_factors = [0.25, 0.5, 1, 2, 4]

    def __init__(
        self, in_channels: Sequence[int], out_channels: int = 256, freeze_resampling: bool = False
    ) -> None:
        width = in_channels[-1]
        super().__init__([width] * 4, out_channels, num_outs=5, norm_cfg=dict(type=LayerNorm2d, eps=1e-5))

        def build_upsampler() -> nn.Module:
            return nn.ConvTranspose2d(width, width, 2, stride=2)

        self.resample = nn.ModuleList(
            [
                nn.Sequential(build_upsampler(), nn.BatchNorm2d(width), nn.GELU(), build_upsampler()),
                nn.Sequential(build_upsampler()),
                nn.Identity(),
                nn.MaxPool2d(2, ceil_mode=True),
            ]
        )
        self.freeze_resampling = freeze_resampling
        self.resample.requires_grad_(not freeze_resampling)

    def train(self, mode: bool = True) -> SimplePyramid:
        super().train(mode)
        self.resample.train(mode and not self.freeze_resampling)
        return self

    def forward(self, maps: Sequence[Tensor]) -> FeatureMaps:
        levels = [
            output(lateral(resample(maps[-1]))).to(maps[-1].dtype)
            for resample, lateral, output in zip(
                self.resample, self.lateral_convs, self.fpn_convs, strict=True
            )
        ]
        return FeatureMaps([*levels, levels[-1][:, :, ::2, ::2]], backbone=maps[-1])
