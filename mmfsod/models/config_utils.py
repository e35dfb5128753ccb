"""Completion and validation of the config dicts of a detector's modules."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.registry import Registry

from mmfsod.config.values import suggest_key
from mmfsod.errors import UserError

NMS_KEYS = {"nms": (), "soft_nms": ("sigma", "min_score", "method")}
_NMS_SPEC = dict.fromkeys(["type", "iou_threshold", "class_agnostic", *NMS_KEYS["soft_nms"]])
_STAGE_SPEC = dict.fromkeys(["assigner", "sampler", "pos_weight", "debug"])
_PROPOSAL_SPEC = {"nms": _NMS_SPEC, **dict.fromkeys(["max_per_img", "nms_pre", "min_bbox_size"])}
_DETECTION_SPEC = {"nms": _NMS_SPEC, **dict.fromkeys(["max_per_img", "score_thr", "refine", "part_penalty"])}
# The keys that the detector and its heads read, as a `KeySpec`.
STAGE_KEYS: dict[str, dict[str, Any]] = {
    "train_cfg": {
        "rpn": _STAGE_SPEC | {"allowed_border": None},
        "rpn_proposal": _PROPOSAL_SPEC,
        "rcnn": _STAGE_SPEC,
    },
    "test_cfg": {"rpn": _PROPOSAL_SPEC, "rcnn": _DETECTION_SPEC, "mirror": None},
}


def get_module_class(cfg: Mapping[str, Any], registry: Registry = MODELS) -> Any:
    """Return the class that `cfg` builds."""
    module_class = registry.get(cfg["type"]) if isinstance(cfg["type"], str) else cfg["type"]
    if module_class is None:
        matches = difflib.get_close_matches(cfg["type"], registry.module_dict, n=1)
        hint = f"Did you mean {matches[0]!r}?" if matches else "Import its module with --custom-imports."
        raise UserError(f"The type {cfg['type']!r} is not registered. {hint}")
    return module_class


def fill_config(cfg: Mapping[str, Any], name: str, **values: Any) -> ConfigDict:
    """Return a copy of `cfg` with `values`, which other modules determine.

    Raises:
        UserError: If `cfg`, whose dotted key is `name`, sets one of them to another value.
    """
    for key, value in values.items():
        if cfg.get(key) is not None and _normalize(cfg[key]) != _normalize(value):
            raise UserError(
                f"{name}.{key} is {cfg[key]!r}, but the other modules require {value!r}. Remove the key."
            )
    return ConfigDict({**cfg, **values})


def _normalize(value: Any) -> Any:
    """Make a tuple equal to a list, and the size (7, 7) equal to 7."""
    if not isinstance(value, list | tuple):
        return value
    items = [_normalize(item) for item in value]
    return items[0] if len(items) == 2 and items[0] == items[1] else items


def validate_keys(cfg: Mapping[str, Any], name: str, known: Collection[str]) -> None:
    """Reject the keys of `cfg`, whose dotted key is `name`, that are not `known`."""
    if unknown := cfg.keys() - set(known):
        raise UserError(f"Unknown config key {name}.{min(unknown)}. {suggest_key(min(unknown), known)}")


def validate_section(cfg: Mapping[str, Any] | None, section: str, head: object) -> None:
    """Reject the settings that `head` would ignore in a `section`, such as "test_cfg.rpn"."""
    if cfg is None:
        return
    group, stage = section.split(".")
    name, known = f"model.{section}", STAGE_KEYS[group][stage]
    if type(head).__module__.startswith("mmfsod."):  # Another package's head may read further keys.
        validate_keys(cfg, name, known)
    if cfg.get("debug"):
        raise UserError(f"{name}.debug has no effect. Remove the key.")
    if missing := [key for key in ("nms", "max_per_img", "score_thr") if key in known and key not in cfg]:
        raise UserError(f"{name} needs the key {missing[0]!r}.")
    if "nms" in cfg:
        _validate_nms(cfg["nms"], f"{name}.nms")


def _validate_nms(cfg: Mapping[str, Any], name: str) -> None:
    # This also protects model files: `mmcv.ops.batched_nms` passes the type to `eval`.
    if (nms_type := cfg.get("type", "nms")) not in NMS_KEYS:
        raise UserError(f"{name}.type is {nms_type!r}; choose one of {', '.join(NMS_KEYS)}.")
    validate_keys(cfg, name, ("type", "iou_threshold", "class_agnostic", *NMS_KEYS[nms_type]))
    if not isinstance(cfg.get("iou_threshold"), int | float):
        raise UserError(f"{name}.iou_threshold is {cfg.get('iou_threshold')!r}; expected a number.")
    if cfg.get("method", "linear") not in ("linear", "gaussian", "naive"):
        raise UserError(f"{name}.method is {cfg['method']!r}; choose linear, gaussian or naive.")


def validate_box_coder(coder: Any, name: str) -> None:
    """Reject a box coder that a batched head cannot use."""
    if not getattr(coder, "clip_border", True) or coder.use_box_type:
        raise UserError(f"{name}.bbox_coder must keep clip_border=True and use_box_type=False in this head.")
