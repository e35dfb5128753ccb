"""Migration of the model configs that version 0.1.0 stored in model files and config.json."""

import copy
from contextlib import suppress
from functools import reduce
from operator import getitem

from mmfsod.config.values import ConfigValues

_NMS_SECTIONS = ("train_cfg.rpn_proposal", "test_cfg.rpn", "test_cfg.rcnn")
# Version 0.1.0 accepted these keys and ignored or overwrote them, so its models were trained without them.
IGNORED_KEYS = (
    "neck.in_channels",
    "rpn_head.anchor_generator.strides",
    "rpn_head.bbox_coder.clip_border",
    "rpn_head.reg_decoded_bbox",
    "rpn_head.train_cfg",
    "rpn_head.test_cfg",
    *(f"roi_head.{key}" for key in ("train_cfg", "test_cfg", "num_classes")),
    *(f"roi_head.bbox_head.{key}" for key in ("in_channels", "roi_feat_size", "num_classes")),
    "roi_head.bbox_head.bbox_coder.clip_border",
    *(
        f"{key}.in_channels"
        for key in ("rpn_head.contrast", "roi_head.contrast", "roi_head.sampled_contrast")
    ),
    *(f"roi_head.scorer.{key}" for key in ("in_channels", "num_classes")),
    *(
        f"train_cfg.{stage}.{key}"
        for stage in ("rpn", "rcnn")
        for key in ("pos_weight", "allowed_border", "debug")
    ),
    *(
        f"train_cfg.{stage}.assigner.{key}"
        for stage in ("rpn", "rcnn")
        for key in (
            "gt_max_assign_all",
            "ignore_iof_thr",
            "iou_calculator",
            "gpu_assign_thr",
            "perm_repeat_gt_cfg",
        )
    ),
    *(f"{section}.nms.{key}" for section in _NMS_SECTIONS for key in ("sigma", "min_score", "method")),
    "test_cfg.rcnn.nms.class_agnostic",
)


def drop_ignored_settings(model: ConfigValues) -> ConfigValues:
    """Return a copy of a 0.1.0 model config that builds the detector which that version built."""
    model, keys = copy.deepcopy(model), list(IGNORED_KEYS)
    keys += [f"{s}.nms.type" for s in _NMS_SECTIONS if _get_value(model, f"{s}.nms.type") != "nms"]
    if _get_value(model, "rpn_head.type") == "TernaryRPNHead":
        keys.append("rpn_head.loss_cls")
    if not _get_value(model, "roi_head.bbox_head.reg_decoded_bbox"):
        keys.append("roi_head.bbox_head.reg_decoded_bbox")
    if _get_value(model, "train_cfg.rcnn.sampler.type") == "HierarchicalSampler":  # It saw a single level.
        model["train_cfg"]["rcnn"]["sampler"]["type"] = "BatchedRandomSampler"
    for parent_key, _, key in (dotted_key.rpartition(".") for dotted_key in keys):
        if isinstance(parent := _get_value(model, parent_key), dict):
            parent.pop(key, None)
    return model


def _get_value(model: ConfigValues, dotted_key: str) -> object:
    with suppress(KeyError, TypeError):
        return reduce(getitem, dotted_key.split("."), model)
    return None
