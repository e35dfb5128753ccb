"""Validation of model configs from untrusted files: allowed module types and size limits."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mmfsod.models  # noqa: F401  # isort: skip
import torch
from mmdet.registry import MODELS, TASK_UTILS
from torch.overrides import TorchFunctionMode

from mmfsod.errors import UserError

# Some other OpenMMLab modules read configs, checkpoints or the network in their constructors.
MMLAB_PREFIXES = ("mmdet.", "mmcv.", "mmengine.")
BUILTIN_PREFIXES = (*MMLAB_PREFIXES, "mmfsod.", "timm.", "torch.")
ALLOWED_PREFIXES = (
    "mmcv.cnn.bricks.",
    "mmdet.models.backbones.",  # They read checkpoints only in `init_weights`, which loading does not call.
    "mmdet.models.data_preprocessors.data_preprocessor",
    "mmdet.models.dense_heads.rpn_head",
    *(
        f"mmdet.models.layers.{name}"
        for name in ("activations", "brick_wrappers", "dropblock", "normed_predictor")
    ),
    "mmdet.models.losses.",
    "mmdet.models.necks.",
    *(f"mmdet.models.roi_heads.{name}." for name in ("bbox_heads", "roi_extractors", "shared_heads")),
    *(f"mmdet.models.roi_heads.{name}_roi_head" for name in ("cascade", "double", "standard")),
    *(
        f"mmdet.models.task_modules.{name}."
        for name in ("assigners", "coders", "prior_generators", "samplers")
    ),
    "mmengine.model.base_model.data_preprocessor",
)
# Dicts whose `type` no registry resolves. The detector validates `nms` itself.
UNREGISTERED_KEYS = ("nms", "roi_layer", "overrides")
# A RoI extractor looks its layer up among all names in `mmcv.ops`.
ALLOWED_ROI_LAYERS = ("RoIAlign", "RoIPool")
# Far above real configs. The keys of MAX_VALUE_BY_KEY cost time or memory without adding weights.
DEFAULT_MAX_VALUE, MAX_PLUGIN_VALUE, MAX_NESTING_DEPTH = 20_000, 10**9, 16
MAX_VALUE_BY_KEY = dict(
    refine=10,
    queries=32,
    num_outs=16,
    sampling_ratio=16,
    context=16,
    output_size=64,
    long_side=8192,
    halve_at=10**9,
)
# Tensor elements that a model may allocate beyond its file's size: enough for a frozen ViT-B from a hub.
MAX_UNSTORED_ELEMENTS = 250_000_000


def validate_model_config(
    node: Any, source: Path, keys: tuple[str, ...] = (), default_limit: int = DEFAULT_MAX_VALUE
) -> None:
    """Raise `UserError` for keys that access external resources and for values above the size limits.

    Args:
        node: A model config, or a value nested in one.
        source: The file that holds the config, for the message.
        keys: The path of `node` in the config.
        default_limit: The limit of a number whose key is not in `MAX_VALUE_BY_KEY`.
    """
    name, last_key = ".".join(keys), keys[-1] if keys else ""
    if len(keys) > MAX_NESTING_DEPTH:
        raise UserError(f"The model config of {source} is nested over {MAX_NESTING_DEPTH} levels deep.")
    if isinstance(node, int | float) and not abs(node) <= (
        limit := MAX_VALUE_BY_KEY.get(last_key, default_limit)
    ):
        raise UserError(f"The model config of {source} sets {name} to {node}; the limit is {limit}.")
    is_other_roi_layer = keys[-2:] == ("roi_layer", "type") and node not in ALLOWED_ROI_LAYERS
    if node and ({"_scope_", "init_cfg"}.intersection(keys) or is_other_roi_layer):
        raise UserError(f"The model config of {source} sets {name}, which a model file may not set.")
    if isinstance(node, dict):
        if "type" in node and last_key not in UNREGISTERED_KEYS:
            # Only a plug-in knows what its numbers cost. `AllocationLimit` still applies to it.
            is_builtin = any(module.startswith(BUILTIN_PREFIXES) for module in _find_modules(node["type"]))
            default_limit = DEFAULT_MAX_VALUE if is_builtin else MAX_PLUGIN_VALUE
        for key, value in node.items():
            validate_model_config(value, source, (*keys, key), default_limit)
    elif isinstance(node, list | tuple):
        for item in node:
            validate_model_config(
                item, source, (*keys, "[]") if isinstance(item, list) else keys, default_limit
            )


def validate_module_type(name: str) -> None:
    """Raise `UserError` unless the type `name` is registered and allowed.

    Types outside OpenMMLab are allowed: mmfsod or a module that the user imported registered them.
    """
    modules = _find_modules(name)
    if not modules or any(
        m.startswith(MMLAB_PREFIXES) and not m.startswith(ALLOWED_PREFIXES) for m in modules
    ):
        raise UserError(
            f"it names {name!r}, which is not a model part known to be safe. If it is a custom type, "
            "import the module that registers it first (--custom-imports or custom_imports)."
        )


def validate_stored_config(model: dict[str, Any], test_size: Any, source: Path) -> None:
    """Raise `UserError` if a model file with this config would be rejected. It builds nothing."""

    def validate_types(node: Any) -> None:
        if isinstance(node, dict):
            if "type" in node:
                validate_module_type(node["type"])
            node = [child for key, child in node.items() if key not in UNREGISTERED_KEYS]
        for child in node if isinstance(node, list | tuple) else ():
            validate_types(child)

    validate_model_config([model, test_size], source)
    validate_types(model)


def strip_initialization(node: Any) -> Any:
    """Return a copy of a model config for a model file, without initializers and local paths.

    mmfsod's modules keep the name in `pretrained`, by which a model file refers to a frozen backbone.
    """
    if isinstance(node, list | tuple):
        return type(node)(map(strip_initialization, node))
    if not isinstance(node, dict):
        return node
    node = {key: strip_initialization(value) for key, value in node.items() if key != "init_cfg"}
    if node.get("_scope_") == "mmdet":
        del node["_scope_"]
    if any(module.startswith(MMLAB_PREFIXES) for module in _find_modules(node.get("type"))):
        node.pop("pretrained", None)
    elif isinstance(node.get("pretrained"), str) and Path(node["pretrained"]).is_absolute():
        node["pretrained"] = Path(node["pretrained"]).name
    return node


def _find_modules(type_name: Any) -> list[str]:
    """Return the Python modules of the classes registered as `type_name`, without importing anything."""
    name = str(type_name).removeprefix("mmdet.")
    return [
        r.module_dict[name].__module__ for r in (MODELS, MODELS.parent, TASK_UTILS) if name in r.module_dict
    ]


class AllocationLimit(TorchFunctionMode):
    """Raises `UserError` before the tensors allocated in the block exceed `max_elements` in total."""

    FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
    MIN_ELEMENT_COST = 100_000  # Per tensor, to also limit the number of small layers.

    def __init__(self, max_elements: int) -> None:
        self.remaining_elements = max_elements

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in self.FACTORIES and args:
            self.remaining_elements -= max(torch.empty(*args, device="meta").numel(), self.MIN_ELEMENT_COST)
            if self.remaining_elements < 0:
                raise UserError("it describes a model far larger than the weights in the file.")
        return func(*args, **kwargs or {})
