"""Any timm model as a backbone."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import timm
import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from mmfsod.errors import UserError
from mmfsod.models.backbones.base import Backbone
from mmfsod.ops.padding import pad_to_multiple

MIN_STRIDE = 4
# The arguments with which timm's transformers accept any input size.
DYNAMIC_SIZE_ARGUMENTS = {"dynamic_img_size": True, "strict_img_size": False}


def create_timm_model(arch: str, overrides: Mapping[str, Any] | None, **arguments: Any) -> Any:
    """Build the timm model `arch` without its classifier or weights, for any input size if it supports that.

    Args:
        arch: timm's name, with or without a pretrained tag.
        overrides: The user's constructor arguments.
        **arguments: Further constructor arguments.
    """
    name, _, tag = arch.partition(".")
    if not timm.is_model(name):
        raise UserError(f"model.backbone.arch is {arch!r}, which is not in timm.list_models().")
    # A model file must not make timm fetch and unpickle a file.
    if keys := [key for key in overrides or {} if key.startswith(("pretrained", "checkpoint"))]:
        raise UserError(
            f"model.backbone.overrides.{keys[0]} is not supported. Set model.backbone.pretrained."
        )
    model_classes = [c for c in vars(_get_timm_module(arch)).values() if hasattr(c, "forward_features")]
    accepted = {key for model_class in model_classes for key in inspect.signature(model_class).parameters}
    arguments |= {key: value for key, value in DYNAMIC_SIZE_ARGUMENTS.items() if key in accepted}
    if "weight_init" not in accepted:
        arguments.pop("weight_init", None)
    # Not `timm.create_model`, which would follow a name with a source prefix to the network.
    constructor = timm.models.model_entrypoint(name)
    return constructor(
        pretrained=False, pretrained_cfg=tag or None, num_classes=0, **arguments, **overrides or {}
    )


def _get_timm_module(arch: str) -> Any:
    return sys.modules[timm.models.model_entrypoint(arch.partition(".")[0]).__module__]


@MODELS.register_module()
class TimmBackbone(Backbone):
    """The feature maps of a timm model.

    Args:
        arch: timm's name, such as "convnext_tiny".
        pretrained: A hub name, such as "timm/convnext_tiny.fb_in22k", or a path. None gives random weights.
        overrides: Arguments for timm's constructor. By default the backbone returns one map for each stride
            from 4 on; `out_indices` selects others.
        frozen_stages: Freeze the stem and this many stages, or blocks of a ViT. -1 freezes nothing.
        with_cp: Recompute activations in the backward pass, to save memory.
        norm_eval: Keep batch norms in evaluation mode during training.
        normalize_outputs: Apply a parameter-free layer norm to each map. The default is True for a model
            without batch norms, whose residual stream is unnormalized.
    """

    def __init__(
        self,
        arch: str,
        pretrained: str | None = None,
        overrides: dict[str, Any] | None = None,
        frozen_stages: int = -1,
        with_cp: bool = False,
        norm_eval: bool = True,
        normalize_outputs: bool | None = None,
    ) -> None:
        super().__init__()
        self.arch, self.pretrained, self.overrides, self.norm_eval = (
            arch,
            pretrained,
            overrides or {},
            norm_eval,
        )
        self.timm_model = create_timm_model(arch, overrides, features_only=True)
        channels, strides = self.timm_model.feature_info.channels(), self.timm_model.feature_info.reduction()
        min_stride = 0 if "out_indices" in self.overrides else MIN_STRIDE
        self.output_indices = list(
            {stride: i for i, stride in enumerate(strides) if stride >= min_stride}.values()
        )
        self.out_channels = [channels[index] for index in self.output_indices]
        self.strides = [strides[index] for index in self.output_indices]
        self.size_divisor = self.strides[-1]
        has_batch_norm = any(isinstance(module, _BatchNorm) for module in self.modules())
        self.normalize_outputs = not has_batch_norm if normalize_outputs is None else normalize_outputs
        self.frozen_modules = self._find_frozen_modules(frozen_stages)
        for module in self.frozen_modules:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
        self.window_size, self.fixed_size = self._find_size_constraint()
        if with_cp:
            self.timm_model.set_grad_checkpointing()
        self.train()

    def _find_frozen_modules(self, frozen_stages: int) -> list[nn.Module]:
        """Return the modules that are registered before the first stage that trains."""
        if frozen_stages < 0:
            return []
        features = self.timm_model.feature_info.info
        stages = [
            _normalize_name(info["module"]) + "." for info in features if info["reduction"] >= MIN_STRIDE
        ]
        if frozen_stages > len(stages):
            raise UserError(
                f"model.backbone.frozen_stages is {frozen_stages}; {self.arch} has {len(stages)}."
            )
        names, modules = zip(*self.timm_model.named_modules(), strict=True)
        stage = stages[max(frozen_stages - 1, 0)]
        indices = [index for index, name in enumerate(names) if f"{_normalize_name(name)}.".startswith(stage)]
        if not indices:
            raise UserError(
                f"timm does not name the stages of {self.arch}. Use model.frozen, not frozen_stages."
            )
        return list(modules[: indices[-1] + 1 if frozen_stages else indices[0]])

    @torch.no_grad()
    def _find_size_constraint(self) -> tuple[int, int | None]:
        """Return the multiple that the input's sides must be, and their only valid size if there is one."""
        cfg = getattr(self.timm_model, "pretrained_cfg", {})
        if not cfg.get("fixed_input_size"):
            return self.size_divisor, None
        native_size = self.overrides.get("img_size", cfg["input_size"][-1])
        for multiple in (self.size_divisor, native_size):
            try:
                self.timm_model.eval()(torch.zeros(1, 3, multiple, 2 * multiple))
                return multiple, None
            except RuntimeError, AssertionError:
                continue
        return native_size, native_size

    def own_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        overrides = {key: value for key, value in self.overrides.items() if key != "out_indices"}
        with torch.random.fork_rng(devices=[]):
            full_model = create_timm_model(self.arch, overrides)
        if convert := getattr(_get_timm_module(self.arch), "checkpoint_filter_fn", None):
            weights = convert(weights, full_model)
        # timm's feature wrappers rename modules, and drop those after the last stage.
        keys = {_normalize_name(key.removeprefix("timm_model.")): key for key in self.state_dict()}
        tensors = {keys[name]: weights[key] for key in weights if (name := _normalize_name(key)) in keys}
        # A stage's tensor that even the full model lacks shows that the file is for a deeper one.
        unknown = weights.keys() - full_model.state_dict().keys()
        return tensors | {key: weights[key] for key in unknown if key.startswith(("stage", "layer", "block"))}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        norms = [module for module in self.modules() if self.norm_eval and isinstance(module, _BatchNorm)]
        for module in (*norms, *self.frozen_modules):
            if not any(parameter.requires_grad for parameter in module.parameters()) or module in norms:
                module.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map normalized (B, 3, H, W) images to one (B, D, H / stride, W / stride) map per stride."""
        if self.fixed_size and max(images.shape[2:]) > self.fixed_size:
            raise UserError(
                f"{self.arch} accepts sides of up to {self.fixed_size}, and got {tuple(images.shape[2:])}. "
                "Raise model.backbone.overrides.img_size, or use smaller images."
            )
        images = pad_to_multiple(images, self.size_divisor)
        features: Sequence[Tensor] = self.timm_model(pad_to_multiple(images, self.window_size))
        is_channels_last, maps = getattr(self.timm_model, "output_fmt", "NCHW") == "NHWC", []
        for index, stride in zip(self.output_indices, self.strides, strict=True):
            map_ = features[index] if is_channels_last else features[index].permute(0, 2, 3, 1)
            map_ = map_[:, : images.shape[2] // stride, : images.shape[3] // stride]
            map_ = F.layer_norm(map_, [int(map_.shape[3])]) if self.normalize_outputs else map_
            maps.append(map_.permute(0, 3, 1, 2))
        return tuple(maps)


def _normalize_name(name: str) -> str:
    """Make a module's names in a timm model and in its feature wrapper equal."""
    return name.removeprefix("model.").removeprefix("body.").replace("_", ".")
