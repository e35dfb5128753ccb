"""The base classes of backbones and other pretrained modules."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mmfsod.models.backbones.weights import (
    find_weights,
    get_hub_revision,
    load_state_dict_strictly,
    read_weights,
)


class Pretrained(nn.Module):
    """A module whose initial weights come from `pretrained`: a hub name, a path, or None for random ones."""

    pretrained: str | None = None
    # The hub commit that `load_pretrained` read, or None for a local file.
    loaded_revision: str | None = None
    is_pretrained_loaded = False

    def init_weights(self) -> None:
        """Run the initialization of any other base class, and then load `pretrained`."""
        if init_weights := getattr(super(), "init_weights", None):
            init_weights()
        self.load_pretrained()

    def own_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert a pretrained file's tensors to this module's state dict, dropping the unused ones."""
        return weights

    def load_pretrained(self, revision: str | None = None) -> None:
        """Load the weights of `pretrained`, at the hub commit `revision` if it is given."""
        if self.pretrained is None:
            return
        path = find_weights(self.pretrained, revision)
        weights = self.own_tensors(read_weights(path))
        load_state_dict_strictly(self, weights, f"The weights {self.pretrained} do not fit the model.")
        self.loaded_revision, self.is_pretrained_loaded = get_hub_revision(path), True


def initialize_weights(detector: Any, init_weights: Callable[[], None], load_pretrained: bool) -> None:
    """Run MMDetection's `init_weights` of `detector`, with or without reading pretrained weights."""
    modules = [module for module in detector.modules() if isinstance(module, Pretrained)]
    if load_pretrained:
        init_weights()
        for module in modules:
            if not module.is_pretrained_loaded:  # Its `init_weights` is overridden, or was not reached.
                module.load_pretrained()
        return
    if not isinstance(detector.backbone, Pretrained):
        detector.backbone.is_init = True  # Skips the checkpoint that its `init_cfg` names.
    sources = [module.pretrained for module in modules]
    for module in modules:
        module.pretrained = None
    init_weights()
    for module, source in zip(modules, sources, strict=True):
        module.pretrained = source


class Backbone(Pretrained):
    """`forward` turns normalized images into one map for each entry of `out_channels` and `strides`.

    The detector sizes the neck and heads from these, and pads images to a multiple of `size_divisor`.
    """

    out_channels: list[int]
    strides: list[int]
    size_divisor: int
