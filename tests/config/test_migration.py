"""Model configs that version 0.1.0 stored, with settings that it ignored."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from mmfsod.config.loader import load_config
from mmfsod.config.migration import drop_ignored_settings
from mmfsod.config.values import TUPLES_KEY, apply_overrides
from mmfsod.errors import UserError
from mmfsod.storage.model_file import load_model

IGNORED = {
    "model.neck.in_channels": [256],
    "model.rpn_head.anchor_generator.strides": [4, 8, 16, 32, 64],
    "model.rpn_head.loss_cls": dict(type="CrossEntropyLoss", use_sigmoid=True),
    "model.roi_head.bbox_head.num_classes": 80,
    "model.roi_head.bbox_head.roi_feat_size": 7,
    "model.train_cfg.rcnn.pos_weight": 5,
    "model.train_cfg.rcnn.mask_size": 28,
    "model.train_cfg.rcnn.sampler.type": "HierarchicalSampler",
    "model.test_cfg.rcnn.nms": dict(type="soft_nms", iou_threshold=0.5, min_score=0.9, class_agnostic=True),
    "model.test_cfg.rpn.nms.type": "no_such_nms",
}


@torch.no_grad()
def test_load_model_of_first_release_predicts_without_ignored_settings(project):
    images, _ = tiny.build_batch([])
    expected = tiny.detect(load_model("tuned")[0], images)
    tiny.rewrite_model("tuned", IGNORED)
    with pytest.raises(UserError, match="in_channels"):
        load_model("tuned")
    with safe_open("tuned/model.safetensors", "pt") as file:
        description = json.loads(file.metadata()["mmfsod"])
    del description[TUPLES_KEY]
    save_file(tiny.load_weights("tuned"), "old.safetensors", {"mmfsod": json.dumps(description)})
    torch.testing.assert_close(
        tiny.detect(load_model("old.safetensors")[0], images), expected, atol=0, rtol=0
    )


def test_load_config_stored_run_of_first_release_drops_ignored_settings(project):
    path = Path("tuned/config.json")
    expected, content = load_config(path).model, apply_overrides(json.loads(path.read_text()), IGNORED)
    del content[TUPLES_KEY]
    path.write_text(json.dumps(content))
    for stage in ("rpn", "rcnn"):
        del expected["test_cfg"][stage]["nms"]["type"]
    assert load_config(path).model == expected


@pytest.mark.parametrize(
    "recipe", ["htrpn-pdc_vit-s_voc", "mpsr_r101_voc", "proto_dinov2-s_custom", "tfa_r101_voc"]
)
def test_drop_ignored_settings_preserves_shipped_recipes(recipe):
    model = load_config(recipe).model
    assert drop_ignored_settings(model) == model
