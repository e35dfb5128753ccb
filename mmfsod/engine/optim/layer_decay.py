"""imTED's layer-wise learning rates, in the minimum number of parameter groups."""

from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

# For each key of `paramwise_cfg`: the module's prefix, its blocks, and the layers before the blocks.
LAYER_STACKS = {
    "encoder_decay": ("backbone.vit.", "blocks", ("cls_token", "pos_embed", "patch_embed.")),
    "decoder_decay": ("roi_head.bbox_head.", "decoder_blocks", ("norm.", "decoder_embed.")),
}


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor(DefaultOptimWrapperConstructor):
    """Takes mmengine's `paramwise_cfg`, and in it `encoder_decay` and `decoder_decay`.

    Of n blocks, block i learns at decay ** (n - i) of the rate, and the embeddings at decay ** (n + 1).
    """

    paramwise_keys = tuple(LAYER_STACKS)

    def add_params(self, params: list[Any], module: nn.Module, prefix: str = "", **flags: Any) -> None:
        if prefix:
            super().add_params(params, module, prefix, **flags)
            return
        tensor_groups: list[dict[str, Any]] = []
        super().add_params(tensor_groups, module)
        multipliers = self.compute_lr_multipliers(module)
        # mmengine makes a group of each tensor, and so a fused optimizer's kernel would run once for each.
        groups: dict[str, dict[str, Any]] = {}
        for options in tensor_groups:
            (parameter,) = options.pop("params")
            options.setdefault("lr", self.base_lr)
            options["lr"] *= multipliers.get(parameter, 1)
            group = groups.setdefault(repr(sorted(options.items())), {**options, "params": []})
            group["params"].append(parameter)
        params.extend(groups.values())

    def compute_lr_multipliers(self, model: nn.Module) -> dict[nn.Parameter, float]:
        multipliers = {}
        for key, (module_prefix, blocks, embeddings) in LAYER_STACKS.items():
            layers = {}
            for name, parameter in model.named_parameters():
                if name.startswith(f"{module_prefix}{blocks}."):
                    layers[parameter] = int(name.removeprefix(module_prefix).split(".")[1])
                elif name.startswith(tuple(module_prefix + embedding for embedding in embeddings)):
                    layers[parameter] = -1
            depth, decay = max(layers.values(), default=0) + 1, self.paramwise_cfg.get(key, 1)
            multipliers.update({parameter: decay ** (depth - layer) for parameter, layer in layers.items()})
        return multipliers
