"""Loading an untrusted model or checkpoint executes no code. Each payload here would create a file."""

import json
import sys
from pathlib import Path

import pytest
import tiny
import torch

from mmfsod.errors import UserError
from mmfsod.storage.model_file import load_model

TEST_COMMAND = ("test", "tiny.py", "tuned")
PAYLOAD_SOURCE = "from pathlib import Path\nPath('ran').touch()\ndef build(*arguments, **settings): ...\n"
CONV = dict(type="ConvModule", in_channels=1, out_channels=1, kernel_size=1)
EXTERNAL_REFERENCES = {
    "a dotted type": {"model.backbone": dict(type="payload.build")},
    "a module's name": {"model.backbone": dict(type="payload")},
    "a nested type": {"model.roi_head.bbox_head.loss_bbox.type": "payload.build"},
    "a type in a list": {"model.backbone": [dict(type="payload.build")]},
    "a name that is not under `type`": {"model.backbone": dict(CONV, padding_mode="payload.build")},
    "a scope": {"model.neck._scope_": "payload"},
    "custom_imports": {"model.custom_imports": dict(imports=["payload"])},
    "a checkpoint to load": {"model.rpn_head.init_cfg": dict(type="Pretrained", checkpoint="payload.pth")},
    "an OpenMMLab module that reads configs": {
        "model.backbone": dict(type="KnowledgeDistillationSingleStageDetector", teacher_config="payload.py")
    },
    "a timm source": {"model.backbone.arch": "local-dir:."},
    "timm's loader": {
        "model.backbone.overrides.pretrained": True,
        "model.backbone.overrides.pretrained_cfg_overlay": dict(file="payload.pth", custom_load=False),
    },
    "an NMS type, which mmcv evaluates": {
        "model.roi_head": dict(
            type="StandardRoIHead",
            bbox_roi_extractor=tiny.MODEL["roi_head"]["bbox_roi_extractor"],
            bbox_head=tiny.MODEL["roi_head"]["bbox_head"],
        ),
        "model.test_cfg.rcnn.nms.type": "__import__('payload').build",
    },
    "a RoI layer": {
        "model.roi_head.bbox_roi_extractor": dict(
            type="SingleRoIExtractor", roi_layer=dict(type="get_compiler_version")
        )
    },
    "not a detector": {"model": dict(type="Dropout")},
}
OVERSIZED_VALUES = {
    "model.neck.out_channels": 19_000,
    "model.neck.num_outs": 10_000,
    "model.neck.dilations": [1] * 5000,
    "model.backbone.overrides.depth": 19_000,
    "model.backbone.overrides.embed_dim": 10**9,
    "model.roi_head.bbox_roi_extractor.sampling_ratio": 5000,
    "model.roi_head.scorer": dict(type="PrototypeScorer", matcher=dict(queries=1000)),
    "model.test_cfg.rcnn": dict(refine=1000),
    "test_size.long_side": 19_000,
    "model.frozen": json.loads("[" * 200 + "]" * 200),
}


class PicklePayload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.fixture(autouse=True)
def assert_payload_not_executed(project, monkeypatch):
    Path("payload.py").write_text(PAYLOAD_SOURCE)
    torch.save({"model": PicklePayload(), "format_version": 1}, "payload.pth")
    monkeypatch.syspath_prepend(project)
    yield
    sys.modules.pop("payload", None)
    assert not (project / "ran").exists()


@pytest.mark.parametrize("name", EXTERNAL_REFERENCES)
def test_model_config_external_reference_is_rejected(name, command):
    tiny.rewrite_model("tuned", EXTERNAL_REFERENCES[name])
    message = command.get_error_message(*TEST_COMMAND)
    assert "model.safetensors" in message and "payload.pth" not in message


def test_base_model_config_init_cfg_is_rejected(command):
    tiny.rewrite_model("base", {"model.backbone.init_cfg": dict(type="Pretrained", checkpoint="payload.pth")})
    assert "init_cfg" in command.get_error_message("train", "tiny.py", "--base", "base")


def test_base_model_config_inherited_backbone_type_is_validated(command):
    backbone = dict(type="ResNet", depth=18, base_channels=8)
    tiny.rewrite_model("base", {"model.backbone": backbone | dict(norm_cfg=dict(type="payload.build"))})
    message = command.get_error_message(
        "train", "tiny.py", "--base", "base", "--cfg-options", f"model.backbone={backbone}"
    )
    assert "known to be safe" in message


@pytest.mark.parametrize("key", OVERSIZED_VALUES)
def test_load_model_oversized_value_is_rejected(key):
    tiny.rewrite_model("tuned", {key: OVERSIZED_VALUES[key]})
    with pytest.raises(UserError, match=r"the limit is|far larger|nested"):
        load_model("tuned")


@pytest.mark.parametrize("value", [None, "text", 7, [[1]], {"key": 1}])
@pytest.mark.parametrize("field", ["classes", "model", "test_size", "format_version"])
def test_model_metadata_malformed_error_names_file(field, value, command):
    tiny.rewrite_model("tuned", {field: value})
    assert "model.safetensors" in command.get_error_message(*TEST_COMMAND)


def test_pickle_with_code_is_not_executed(command, monkeypatch):
    base = ("train", "tiny_base.py", "--work-dir", "run")
    assert "not an mmfsod model" in command.get_error_message("test", "tiny.py", "payload.pth")
    assert "more than tensors" in command.get_error_message(
        *base, "--cfg-options", "model.backbone.pretrained=payload.pth"
    )
    tiny.run_until_interrupted(command, monkeypatch, base, 3)
    Path("run/checkpoint.pt").write_bytes(Path("payload.pth").read_bytes())
    assert "more than tensors" in command.get_error_message(*base, "--resume")
    hub_backbone = dict(name="payload.pth", sha256="")
    tiny.rewrite_model("tuned", {"hub_backbone": hub_backbone, "model.backbone.pretrained": "payload.pth"})
    assert "more than tensors" in command.get_error_message(*TEST_COMMAND)


def test_model_config_custom_type_requires_custom_imports(command, monkeypatch):
    from mmdet.registry import MODELS

    Path("custom_neck.py").write_text(
        "from mmdet.registry import MODELS\n"
        "@MODELS.register_module()\n"
        "class CustomNeck(MODELS.get('DilatedPyramid')): ...\n"
    )
    tiny.write_config(Path("custom.py"), _base_="tiny.py", custom_imports=dict(imports=["custom_neck"]))
    tiny.rewrite_model("tuned", {"model.neck.type": "CustomNeck"})
    monkeypatch.setattr(MODELS, "_module_dict", dict(MODELS.module_dict))
    assert "custom_imports" in command.get_error_message(*TEST_COMMAND)
    command("test", "custom.py", "tuned")
