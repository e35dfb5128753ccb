"""MMDetection's ResNet, whose tensors have the names of timm's and torchvision's."""

from functools import partial
from typing import Any, Self

import torch
from mmdet.models.backbones import ResNet
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfsod.errors import UserError
from mmfsod.models.backbones.base import Backbone
from mmfsod.ops.memo import Memo


class FoldedNorm(nn.BatchNorm2d):
    """Holds a frozen batch norm, which the convolution before it applies."""

    def forward(self, features: Tensor) -> Tensor:
        return features


class FoldingConv(nn.Conv2d):
    """Scales its kernel instead of its output, which spares a pass over the map in each direction."""

    norm: tuple[FoldedNorm]  # In a tuple, so that it does not become a submodule a second time.

    def fold(self, norm: FoldedNorm) -> None:
        self.norm = (norm,)
        self.affine, self.kernel = Memo(partial(_compute_scale_and_shift, norm.eps)), Memo(_scale_kernel)

    def train(self, mode: bool = True) -> Self:
        # EMAHook swaps weights through `.data`, which `Memo` cannot detect, and then switches the mode.
        if hasattr(self, "kernel"):
            self.affine.key = self.kernel.key = None
        return super().train(mode)

    def forward(self, features: Tensor) -> Tensor:
        (norm,), device = self.norm, features.device.type
        assert norm.running_mean is not None and norm.running_var is not None
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else features.dtype
        scale, shift = self.affine(norm.weight, norm.bias, norm.running_mean, norm.running_var, dtype=dtype)
        return self._conv_forward(features, self.kernel(self.weight, scale, dtype=dtype), shift)


def _compute_scale_and_shift(
    eps: float, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scale = weight * (variance + eps).rsqrt()
    return scale[:, None, None, None], (bias - mean * scale).to(dtype)


def _scale_kernel(kernel: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (kernel * scale).to(dtype)


NORMS: dict[str, dict[str, Any]] = {
    "frozen": dict(
        conv_cfg=dict(type=FoldingConv),
        norm_cfg=dict(type=FoldedNorm, requires_grad=False),
        frozen_stages=1,
        zero_init_residual=False,
    ),
    "group": dict(norm_cfg=dict(type="GN", num_groups=8)),
}


@MODELS.register_module()
class ResNetBackbone(Backbone, ResNet):
    """A ResNet whose frozen batch norms are folded into its convolutions.

    Args:
        norm: "frozen" also freezes the stem and the first stage. "group" trains every layer with GroupNorm,
            for random initial weights.
        width: The stem's channel count, a multiple of 8.
        style: "caffe" puts the stride in the 1 x 1 convolutions, and "pytorch" in the 3 x 3 ones.
        frozen_stages: Freeze the stem and this many stages, or nothing for -1. The default follows `norm`.
        with_cp: Recompute activations in the backward pass, to save memory.
        init_cfg: MMDetection's initialization config, instead of `pretrained`.
    """

    block: Any

    def __init__(
        self,
        depth: int,
        pretrained: str | None = None,
        norm: str = "frozen",
        width: int = 64,
        style: str = "pytorch",
        frozen_stages: int | None = None,
        with_cp: bool = False,
        init_cfg: Any = None,
    ) -> None:
        if norm not in NORMS:
            raise UserError(f"The ResNet's norm is {norm!r}; choose one of {', '.join(NORMS)}.")
        if frozen_stages not in (None, *range(-1, 5)):
            raise UserError(f"model.backbone.frozen_stages is {frozen_stages}; expected -1 to 4.")
        if init_cfg and pretrained:
            raise UserError("model.backbone has both pretrained and init_cfg. Set one of them to None.")
        options = NORMS[norm] | ({} if frozen_stages is None else {"frozen_stages": frozen_stages})
        ResNet.__init__(
            self, depth, base_channels=width, style=style, with_cp=with_cp, init_cfg=init_cfg, **options
        )
        self.has_default_init = init_cfg is None
        convs = [module for module in self.modules() if isinstance(module, FoldingConv)]
        norms = [module for module in self.modules() if isinstance(module, FoldedNorm)]
        for conv, folded_norm in zip(convs, norms, strict=True):
            conv.fold(folded_norm)
        self.pretrained = pretrained
        self.out_channels = [width * self.block.expansion * 2**stage for stage in range(4)]
        self.strides, self.size_divisor = [4, 8, 16, 32], 32

    def init_weights(self) -> None:
        ResNet.init_weights(self)
        # A frozen norm cannot keep random weights' activations from growing with every block.
        for block in self.modules():
            if isinstance(block, self.block) and self.has_default_init and not self.zero_init_residual:
                nn.init.constant_(getattr(block, "norm3", block.norm2).weight, 0.1)
        self.load_pretrained()

    def train(self, mode: bool = True) -> Self:
        ResNet.train(self, mode)
        return self

    def own_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in weights.items() if not name.startswith("fc.")}
