"""Building a detector from a model config."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS
from mmengine.config import ConfigDict

from mmfsod.compat.registries import validate_registry_lookups
from mmfsod.compat.scope import get_mmengine_logger
from mmfsod.errors import UserError, wrap_build_errors
from mmfsod.models import FewShotRCNN
from mmfsod.models.config_utils import get_module_class
from mmfsod.storage.allowlist import MAX_UNSTORED_ELEMENTS, AllocationLimit, validate_module_type

# Constructor arguments for MMDetection's runner, and the settings that replace them in a recipe.
RUNNER_ARGUMENTS = {
    "data_preprocessor": "model.mean and model.std",
    "feature_cache": "the top-level feature_cache",
    "roi_cache": "the top-level roi_cache",
}


def build_detector(
    cfg: dict[str, Any],
    classes: Sequence[str],
    source: Path | None = None,
    untrusted_names: Collection[str] | None = None,
) -> FewShotRCNN:
    """Build a detector without loading weights.

    Args:
        cfg: The `model` section of a config.
        classes: The class names, in label order.
        source: The untrusted file that `cfg` comes from, if any. The allowlist then applies, and the file's
            size limits the model's size.
        untrusted_names: If only a part of `cfg` comes from `source`, the strings in that part.

    Returns:
        The detector, on the CPU.
    """

    def validate_name(name: str) -> None:
        if untrusted_names is None or name in untrusted_names:
            validate_module_type(name)

    get_mmengine_logger()  # Otherwise mmengine creates one that prints every parameter's initialization.
    with wrap_build_errors("model"), ExitStack() as limits:
        if source:
            limits.enter_context(validate_registry_lookups(validate_name))
            limits.enter_context(AllocationLimit(source.stat().st_size + MAX_UNSTORED_ELEMENTS))
            if cfg["backbone"].get("like_imted"):
                # A stored model that does not state this key was trained without `norm_pre`.
                cfg = cfg | {"backbone": {"skip_norm_pre": True} | cfg["backbone"]}
        if not issubclass(get_module_class(cfg), FewShotRCNN):
            raise UserError(f"{cfg['type']} is not a FewShotRCNN. Set model.type='FewShotRCNN'.")
        if key := next(filter(cfg.get, RUNNER_ARGUMENTS), None):
            raise UserError(f"mmfsod's commands do not read model.{key}. Use {RUNNER_ARGUMENTS[key]}.")
        if list(cfg.get("classes") or classes) != list(classes):
            raise UserError("model.classes differs from the classes of the data. Remove the key.")
        return MODELS.build(ConfigDict({**cfg, "classes": list(classes)}))
