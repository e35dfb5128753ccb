"""Input normalization from timm's `pretrained_cfg`, and `norm_pre` under `like_imted`."""

import json

import pytest
import tiny
import torch

from mmfsod.config.loader import load_config
from mmfsod.models.backbones.vit import ViTBackbone
from mmfsod.storage.builder import build_detector

RECIPE = "proto_dinov2-s_voc_base"
AUGREG = {"model.backbone.pretrained": "timm/vit_small_patch16_224.augreg_in21k"}
PRE_NORM = dict(depth=1, embed_dim=8, num_heads=2, img_size=32, pre_norm=True)


@pytest.mark.parametrize(
    ("overrides", "expected_mean"),
    [
        ({}, None),
        (AUGREG, [127.5] * 3),
        (AUGREG | {"model.mean": [1, 2, 3]}, [1, 2, 3]),
        (AUGREG | {"stage": "finetune"}, None),
        ({"model.backbone.pretrained": "timm/vit_base_patch16_clip_224.openai"}, [122.77, 116.75, 104.09]),
        ({"model.backbone.pretrained": "a.pth", "model.backbone.arch": "vit_base_patch16_224"}, None),
        (
            {"model.backbone.pretrained": "a.pth", "model.backbone.arch": "vit_base_patch16_siglip_224"},
            [127.5] * 3,
        ),
    ],
)
def test_load_config_base_stage_gets_mean_of_pretrained_weights(overrides, expected_mean):
    assert load_config(RECIPE, overrides).model.get("mean") == pytest.approx(expected_mean, abs=0.01)


def test_load_config_local_weights_use_the_adjacent_config_json(tmp_path):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": dict(mean=[0] * 3, std=[1] * 3)}))
    model = load_config(RECIPE, {"model.backbone.pretrained": str(tmp_path / "model.safetensors")}).model
    assert (model["mean"], model["std"]) == ([0] * 3, [255] * 3)


def test_load_config_stored_run_keeps_its_preprocessing(tmp_path):
    overrides = AUGREG | {"model.backbone.like_imted": True, "model.backbone.overrides": PRE_NORM}
    assert load_config(RECIPE, overrides).model["backbone"]["skip_norm_pre"] is False
    (tmp_path / "config.json").write_text(
        json.dumps(load_config(RECIPE, overrides, infer_settings=False).to_json_data())
    )
    model = load_config(tmp_path / "config.json").model
    assert "mean" not in model and model["backbone"]["skip_norm_pre"] is True


@torch.no_grad()
def test_vit_like_imted_with_norm_pre_equals_timm_at_the_native_size():
    torch.manual_seed(0)
    backbone = ViTBackbone("vit_tiny_patch16_224", overrides=PRE_NORM, like_imted=True).eval()
    images = torch.randn(1, 3, 32, 32)
    expected = backbone.vit.forward_features(images)
    torch.testing.assert_close(backbone.encode_like_imted(images), expected, atol=0.05, rtol=0)
    backbone.skip_norm_pre = True
    assert (backbone.encode_like_imted(images) - expected).abs().max() > 0.2


@pytest.mark.parametrize(("stated", "expected"), [({}, True), ({"backbone.skip_norm_pre": False}, False)])
def test_build_detector_stored_model_skips_norm_pre_unless_it_states_otherwise(stated, expected, tmp_path):
    (tmp_path / "model").touch()
    cfg = tiny.build_model_config({"backbone.like_imted": True} | stated)
    assert build_detector(cfg, ["a"], tmp_path / "model").backbone.skip_norm_pre is expected
