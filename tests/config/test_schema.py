"""Unknown keys, helper variables, tuples, and configs that earlier versions stored."""

import copy
import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pydantic
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.cli._options import parse_option
from mmfsod.config.components import get_parameter_keys
from mmfsod.config.loader import load_config, read_config_file
from mmfsod.config.recipes import CONFIG_DIRECTORY
from mmfsod.config.schema import RunConfig
from mmfsod.config.values import apply_overrides, list_tuple_keys, restore_tuples
from mmfsod.data.benchmarks import load_benchmark
from mmfsod.errors import UserError
from mmfsod.models import PDCRoIHead
from mmfsod.storage.model_file import load_model, read_model_info
from mmfsod.storage.run_directory import read_run_config

BASE = ("train", "tiny_base.py", "--work-dir", "run")


def list_key_paths(node, path=()):
    if isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(key, str):
                yield (*path, key)
            yield from list_key_paths(child, (*path, key))


@pytest.fixture
def write_child(tmp_path):
    def write_file(text, base="mmfsod::htrpn_r18_voc"):
        (tmp_path / "child.py").write_text(f"_base_ = {base!r}\n{text}\n")
        return tmp_path / "child.py"

    return write_file


@pytest.mark.parametrize(
    "recipe",
    [
        "htrpn-pdc_vit-s_voc",
        "htrpn-pdc_r18_shapes",
        "mpsr_r101_coco",
        "pdc_vit-s_voc07",
        "proto_dinov2-b_voc",
        "proto_dinov2-s_custom",
        "tfa_r101_voc",
    ],
)
def test_from_dict_each_misspelled_key_is_rejected_with_its_correction(recipe):
    values = load_config(recipe).to_dict()
    # Parameter names in `custom_keys` are validated against the built model.
    paths = [path for path in list_key_paths(values) if path[-2:-1] != ("custom_keys",)]
    assert len(paths) > 100
    for *parents, key in paths:
        misspelled, typo = copy.deepcopy(values), key + key[-1]
        node = reduce(getitem, parents, misspelled)
        node[typo] = node.pop(key)
        with pytest.raises(UserError) as error:
            load_benchmark(RunConfig.from_dict(misspelled).data)
        assert f"{'.'.join(map(str, [*parents, typo]))}. Did you mean {key!r}?" in str(error.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("chekpoint_every = 5", "chekpoint_every. Did you mean 'checkpoint_every'"),
        ("model_wrapper_cfg = dict(type='CocoMetric')", "model_wrapper_cfg.*underscore"),
        ("test_sise = dict(long_side=64)\n_copy = test_sise", "Did you mean 'test_size'"),
        ("model = dict(test_cfg=dict(rcnn=dict(nms=dict(iou_thr=0.1))))", "nms.iou_thr"),
        ("model = dict(train_cfg=dict(rcnn=dict(mask_size=28)))", "rcnn.mask_size"),
        ("model = dict(neck=dict(by_shots={1: dict(num_out=4), 10: {}}))", "Did you mean 'num_outs'"),
        ("optim_wrapper = dict(paramwise_cfg=dict(encoder_decay=0.5))", "encoder_decay"),
        ("custom_hooks = [dict(type='EmptyCacheHook', priorty=49)]", "Did you mean 'priority'"),
    ],
)
def test_load_config_unknown_key_in_file_is_named(write_child, text, expected):
    with pytest.raises(UserError, match=expected):
        load_config(write_child(text))


def test_load_config_helper_variables_and_builder_keys_are_accepted(write_child):
    text = """
_unused, rate = 1, 0.5
optim_wrapper = dict(optimizer=dict(lr=rate), clip_grad=dict(type="value", clip_value=1))
model = dict(neck=dict(norm_cfg=dict(type="BN", requires_grad=True), upsample_cfg=dict(mode="nearest")))
custom_hooks = [dict(type="mmengine.EmptyCacheHook", priority=49)]
"""
    assert load_config(write_child(text)).optim_wrapper["optimizer"]["lr"] == 0.5
    with pytest.raises(UserError, match="Unknown config key rate"):
        load_config(write_child(text), {"rate": 0.1})


def test_get_parameter_keys_follows_kwargs_only_into_base_classes():
    class Forwarding(PDCRoIHead):
        def __init__(self, extra, **kwargs):
            self.other = kwargs.pop("other")
            super().__init__(**kwargs)

    class Delegating(PDCRoIHead):
        def __init__(self, **kwargs):
            self.options = dict(**kwargs)

    assert get_parameter_keys(Forwarding).keys() == {"extra", "other", *get_parameter_keys(PDCRoIHead)}
    assert get_parameter_keys(Delegating) is None


def test_run_config_is_frozen_and_replace_returns_a_copy():
    cfg = load_config("tfa_r101_voc_base")
    before = cfg.to_dict()
    with pytest.raises(pydantic.ValidationError):
        cfg.batch.total = 1
    cfg.to_dict()["model"]["neck"].clear()
    assert cfg.replace({"model.neck.out_channels": 8}).model["neck"]["out_channels"] == 8
    assert cfg.to_dict() == before


def test_runtime_file_equals_the_schema_defaults():
    runtime = read_config_file(CONFIG_DIRECTORY / "_base_/runtime.py")
    required = dict(
        recipe="", model={}, data={}, train_pipeline=[], optim_wrapper={}, test_size={"long_side": 1}
    )
    defaults = RunConfig.from_dict(required | dict(schedule=dict(steps=1))).to_dict()
    assert apply_overrides(runtime, {"schedule.steps": 1}).items() <= defaults.items()


@given(
    st.recursive(
        st.integers(),
        lambda items: (
            st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(st.sampled_from("ab"), items)
        ),
    )
)
def test_restore_tuples_inverts_a_json_round_trip(value):
    assert restore_tuples(json.loads(json.dumps(value)), list_tuple_keys(value)) == value


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1,2", [1, 2]), ("(1,2)", (1, 2)), ("(1,2),(3,4)", [(1, 2), (3, 4)]), ("a,b", ["a", "b"])],
)
def test_parse_option_only_parentheses_make_a_tuple(text, expected):
    assert parse_option(f"key={text}") == ("key", expected)


def test_train_tuples_survive_config_json_and_the_model_file(project, command, monkeypatch):
    options = ["train_pipeline.0={'type':'Resize','scale':(48,40)}", "model.neck.dilations=(1,)"]
    tiny.run_until_interrupted(command, monkeypatch, [*BASE, "--cfg-options", *options], 3)
    assert read_run_config(Path("run/config.json")).train_pipeline[0]["scale"] == (48, 40)
    assert "resumed at step 2" in command("train", "run/config.json", "--resume").err
    assert read_model_info(Path("run/model.safetensors")).model["neck"]["dilations"] == (1,)
    assert "already finished" in command(*BASE, "--resume", "--cfg-options", options[0]).err


def test_stored_files_with_formerly_ignored_keys_open_and_resume(project, command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, BASE, 3)
    path, ignored = Path("run/config.json"), {"model.train_cfg.rcnn.pos_weight": -1}
    content = apply_overrides(json.loads(path.read_text()), ignored | {"data_root": "here"})
    path.write_text(json.dumps(content))
    assert "Unknown config key data_root" in command.get_error_message("train", path, "--resume")
    del content["tuple_keys"], content["custom_imports"]
    path.write_text(json.dumps(content))
    assert "resumed at step 2" in command("train", path, "--resume").err
    tiny.rewrite_model("run", ignored)
    assert load_model("run", {"model.test_cfg.rcnn.max_per_img": 1})[0].test_cfg.rcnn.max_per_img == 1


def test_train_misspelled_custom_key_is_rejected(project, command):
    option = "optim_wrapper.paramwise_cfg.custom_keys.pos_embd.decay_mult=0"
    assert "Did you mean 'pos_embed'?" in command.get_error_message(*BASE, "--cfg-options", option)


def test_train_subclasses_get_offset_statistics_and_reinitialized_contrast(project, command, monkeypatch):
    from mmdet.registry import MODELS

    monkeypatch.setattr(MODELS, "_module_dict", dict(MODELS.module_dict))
    for name in ("PDCRoIHead", "ContrastiveHead"):
        MODELS.register_module(
            f"My{name}", module=type(f"My{name}", (MODELS.get(name),), {"__module__": "mine"})
        )
    options = [
        "model.roi_head.type=MyPDCRoIHead",
        "model.rpn_head.contrast={'type':'MyContrastiveHead','dim':4}",
    ]
    command("train", "tiny.py", "--base", "base", "--work-dir", "run", "--cfg-options", *options)
    info = read_model_info(Path("run/model.safetensors"))
    assert info.model["roi_head"]["sampling"]["std"] == info.offsets["std"]


def test_load_config_later_bases_override_earlier_ones(write_child):
    bases = ["mmfsod::tfa_r101_voc", *(f"mmfsod::_base_/backbones/{name}.py" for name in ("vit-b", "r50"))]
    cfg = load_config(write_child("", base=[*bases, "mmfsod::_base_/methods/pdc.py"]))
    assert cfg.model["backbone"] == dict(type="ResNetBackbone", depth=50, pretrained="timm/resnet50.tv_in1k")
    assert (cfg.optim_wrapper["optimizer"]["type"], cfg.model["roi_head"]["type"]) == ("AdamW", "PDCRoIHead")
