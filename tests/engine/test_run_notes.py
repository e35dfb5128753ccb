"""What a run reports about itself: inactive modules, and its pretraining."""

import pytest
import tiny

from mmfsod.storage.provenance import describe_pretraining

A1_NOTE = "ImageNet ResNet-50 (timm's A1 weights, not the papers' Caffe ones)"


def test_train_active_modules_log_counts_without_warning(project, command):
    log = command(
        "train", "tiny_base.py", "--work-dir", "run", "--cfg-options", "model.rpn_head.potential_thr=0.0"
    )
    assert "inactive" not in log.err
    for counter in ("contrast_rows", "rpn_contrast_rows", "pdc_contrast_rows", "anchors_potential"):
        assert sum(row[counter] for row in tiny.read_log_rows("run")) > 0, counter


@pytest.mark.parametrize(
    ("key", "value", "warning_count"),
    [
        ("model.rpn_head.potential_thr", 1.0, 1),
        ("model.rpn_head.contrast.min_iou", 1.1, 1),
        ("model.roi_head.contrast.min_iou", 1.1, 1),
        ("model.roi_head.sampling.per_box", 0, 1),
        ("model.rpn_head.potential_thr", None, 0),
    ],
)
def test_train_warns_only_about_enabled_inactive_module(project, command, key, value, warning_count):
    options = {"model.rpn_head.potential_thr": 0.0, key: value}
    arguments = (f"{name}={setting}" for name, setting in options.items())
    log = command("train", "tiny_base.py", "--work-dir", "run", "--cfg-options", *arguments).err
    assert log.count("was inactive") == log.count(f"Check {key}") == warning_count


@pytest.mark.parametrize(
    ("weights", "remark", "expected"),
    [
        ("timm/resnet50.a1_in1k", None, A1_NOTE),
        ("timm/resnet50.a1_in1k", A1_NOTE, A1_NOTE),
        ("someone/model", f"{A1_NOTE}; extra data", "the weights of someone/model; extra data"),
        (None, A1_NOTE, "none"),
        (None, "none", "none"),
    ],
)
def test_describe_pretraining_names_loaded_weights(weights, remark, expected):
    assert describe_pretraining(weights, remark) == expected
