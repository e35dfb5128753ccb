"""Inheritance over `by_shots` and `by_split` tables, and settings that a config file gives to `test`."""

import json
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.config.loader import load_config, read_user_test_settings
from mmfsod.config.tables import merge_configs, resolve_tables
from mmfsod.errors import UserError


@pytest.fixture
def write_child(tmp_path):
    def write_file(text, base="mmfsod::fsce_r101_voc", name="child.py"):
        (tmp_path / name).write_text(f"_base_ = {base!r}\n{text}\n")
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        "model = dict(roi_head=dict(contrast=dict(loss_weight=0.05)))",
        "model = dict(roi_head=dict(contrast=dict(by_shots={10: dict(loss_weight=0.05)})))",
        "model = dict(roi_head=dict(contrast=dict(by_split={1: dict(loss_weight=0.05)})))",
        "model = dict(roi_head=dict(contrast=dict(loss_weight=dict(by_shots={1: 9, 10: 0.05}))))",
        "_base_.model.roi_head.contrast.loss_weight = 0.05",
        "_base_.merge(dict(model=dict(roi_head=dict(contrast=dict(loss_weight=0.05)))))",
    ],
)
def test_load_config_value_over_table_changes_only_that_value(write_child, text):
    expected = load_config("fsce_r101_voc").model
    expected["roi_head"]["contrast"]["loss_weight"] = 0.05
    assert load_config(write_child(text)).model == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("7", [7, 7, 7]),
        ("dict(by_shots={1: 3, 10: 9})", [3, 9, 9]),
        ("dict(by_split={2: 5})", [6000, 15000, 5]),
        ("dict(by_split={1: dict(by_shots={10: 5})})", [6000, 5, 12000]),
        ("dict(_delete_=True, by_split={2: 5})", [5, 5, 5]),
    ],
)
def test_load_config_table_over_table_takes_effect(write_child, steps, expected):
    path = write_child(f"schedule = dict(steps={steps})")
    selections = [{"data.split": split, "shots.k": k} for split, k in [(1, 1), (1, 10), (2, 10)]]
    assert [load_config(path, selection).schedule.steps for selection in selections] == expected


def test_load_config_three_levels_last_file_takes_precedence(write_child):
    write_child("batch = dict(by_shots={1: dict(total=4, per_device=1)})", name="parent.py")
    text = "batch = dict(total=8)\nlog_every = dict(by_shots={1: 3})\nshots = dict(by_split={1: dict(k=1)})"
    cfg = load_config(write_child(text, base="parent.py"))
    assert cfg.batch.model_dump() == dict(total=8, per_device=1, workers=None)
    assert (cfg.log_every, cfg.schedule.steps) == (3, 6000)


def test_load_config_dict_over_none_entry_raises_only_if_selected(write_child):
    path = write_child("model = dict(roi_head=dict(contrast=dict(loss_weight=0.05)))")
    with pytest.raises(UserError, match=r"shots\.k=1.*model\.roi_head\.contrast"):
        load_config(path, {"shots.k": 1})


def test_load_config_table_in_override_is_resolved_before_later_overrides():
    overrides = {
        "batch": {"by_shots": {1: dict(total=1), 10: dict(total=2, per_device=1)}},
        "batch.total": 6,
        "model.roi_head.contrast.loss_weight": {"by_split": {1: 0.05, 2: 9}},
    }
    cfg = load_config("fsce_r101_voc", overrides)
    assert (cfg.batch.total, cfg.batch.per_device) == (6, 1)
    assert cfg.model["roi_head"]["contrast"]["loss_weight"] == 0.05


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("batch = dict(by_shots={1: dict(totl=4)})", "Did you mean 'total'"),
        ("log_every = dict(by_shots={'one': 4})", "log_every.by_shots"),
        ("log_every = dict(steps=4)", "_delete_=True"),
    ],
)
def test_load_config_invalid_table_error_names_the_key(write_child, text, cause):
    with pytest.raises(UserError, match=cause):
        load_config(write_child(text))


def make_tables(axis, values):
    return st.fixed_dictionaries({1: values, 2: values}).map(lambda entries: {axis: entries})


def make_configs(depth):
    values = st.dictionaries(st.sampled_from("ab"), make_configs(depth - 1)) if depth else st.integers(0, 9)
    values |= make_tables("by_shots", values)
    return values | make_tables("by_split", values)


@given(make_configs(2), make_configs(2), st.integers(1, 2), st.integers(1, 2))
def test_merge_configs_commutes_with_resolve_tables(child, base, split, k):
    selection = {"by_split": split, "by_shots": k}
    expected = merge_configs(resolve_tables(child, selection), resolve_tables(base, selection))
    assert resolve_tables(merge_configs(child, base), selection) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("test_size = dict(long_side=504)", {"test_size.long_side": 504}),
        ("_base_.model.test_cfg.rcnn.max_per_img = 3", {"model.test_cfg.rcnn.max_per_img": 3}),
        (
            "test_size = dict(_delete_=True, long_side=70)",
            {"test_size.long_side": 70, "test_size.multiple": None},
        ),
    ],
)
def test_read_user_test_settings_omits_values_of_shipped_recipes(write_child, text, expected):
    path = write_child(text, base="mmfsod::proto_dinov2-s_voc")
    assert read_user_test_settings(path, load_config(path)) == expected


@pytest.mark.usefixtures("project")
def test_test_command_settings_in_file_equal_cfg_options(command):
    settings = dict(test_size=dict(long_side=32), model=dict(test_cfg=dict(rcnn=dict(max_per_img=1))))
    tiny.write_config(Path("user.py"), _base_="tiny.py", **settings)
    options = ["test_size.long_side=32", "model.test_cfg.rcnn.max_per_img=1"]
    command("test", "tiny.py", "tuned", "--out", "default")
    command("test", "user.py", "tuned", "--out", "file")
    command("test", "tiny.py", "tuned", "--out", "options", "--cfg-options", *options)
    for name in ("metrics.json", "predictions.json"):
        default, file, option = (
            json.loads(Path(out, name).read_text()) for out in ("default", "file", "options")
        )
        assert default != file == option
    assert "overrides" not in json.loads(Path("default/metrics.json").read_text())["protocol"]


@pytest.mark.usefixtures("project")
def test_train_base_model_in_base_stage_is_rejected(command):
    assert "base_model" in command.get_error_message(
        "train", "tiny_base.py", "--cfg-options", "base_model=base"
    )
