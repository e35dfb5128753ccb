"""Model settings that follow from the pretrained backbone.

A base stage writes them into its config, and so into the model file. A stored model thus keeps the
preprocessing that it was trained with, whatever the installed timm says of its backbone.
"""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmfsod.config.schema import RunConfig
from mmfsod.errors import UserError
from mmfsod.files import read_json

logger = logging.getLogger(__name__)


def add_pretrained_settings(cfg: RunConfig, is_stored_run: bool = False) -> RunConfig:
    """Fill in `model.mean`, `model.std` and `model.backbone.skip_norm_pre` where a base stage omits them.

    Args:
        cfg: A config. Fine-tuning inherits these settings from its base model instead.
        is_stored_run: Whether `cfg` is a run's config.json, in which a missing key had its former default.

    Returns:
        The completed config.
    """
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    backbone = cfg.model.get("backbone")
    if cfg.stage != "base" or not isinstance(backbone, dict):
        return cfg
    source = get_pretrained_source(backbone)
    if re.match("open-?mmlab://.*(caffe|detectron)", str(source)):
        raise UserError(
            f"{source} takes BGR images, and mmfsod's recipes give RGB. Use torchvision's weights."
        )
    overrides: dict[str, Any] = {}
    if backbone.get("like_imted") and "skip_norm_pre" not in backbone and _has_norm_pre(backbone):
        overrides["model.backbone.skip_norm_pre"] = is_stored_run
    if not is_stored_run and isinstance(source, str):
        pretrained_cfg = _find_pretrained_cfg(source, str(backbone.get("arch", "")))
        for key, default in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            values = tuple(pretrained_cfg.get(key, default))
            if key not in cfg.model and values != default:
                overrides[f"model.{key}"] = scaled = [round(255 * value, 6) for value in values]
                logger.info("Using model.%s=%s, from timm's pretrained_cfg for the backbone.", key, scaled)
    return cfg.replace(overrides)


def get_pretrained_source(backbone: Mapping[str, Any]) -> str | None:
    """Return the hub name, URL or path of a backbone config's initial weights, or None for random ones."""
    init_cfg = backbone.get("init_cfg") or []
    initializers = [init_cfg] if isinstance(init_cfg, Mapping) else init_cfg
    checkpoints = (item.get("checkpoint") for item in initializers if item.get("type") == "Pretrained")
    return backbone.get("pretrained") or next(checkpoints, None)


def _find_pretrained_cfg(source: str, arch: str) -> dict[str, Any]:
    """Return timm's `pretrained_cfg` for the weights `source`, or {} if it is unknown. Uses no network."""
    from timm.models import get_pretrained_cfg, list_pretrained

    directory = Path(source).parent if Path(source).is_file() else Path(source)
    if (directory / "config.json").is_file():
        description = read_json(directory / "config.json")
        if isinstance(description, dict) and "pretrained_cfg" in description:
            return description["pretrained_cfg"]
    names = list_pretrained()
    # With no name that identifies the weights, the architecture decides only if all of its weights agree.
    matches = [name for name in (Path(source).name, Path(source).stem, directory.name, arch) if name in names]
    candidates = matches[:1] or [name for name in names if name.partition(".")[0] == arch]
    statistics = {(cfg.mean, cfg.std) for cfg in map(get_pretrained_cfg, candidates) if cfg}
    return dict(zip(("mean", "std"), statistics.pop(), strict=True)) if len(statistics) == 1 else {}


def _has_norm_pre(backbone: dict[str, Any]) -> bool:
    import timm
    import torch

    with suppress(Exception), torch.device("meta"):  # Building the detector reports invalid arguments.
        constructor = timm.models.model_entrypoint(backbone["arch"].partition(".")[0])
        vit = constructor(pretrained=False, weight_init="skip", **backbone.get("overrides") or {})
        return not isinstance(vit.norm_pre, torch.nn.Identity)
    return False
