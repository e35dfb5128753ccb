"""The files of docs/extending.md, exactly as printed there."""

import json
import re
from pathlib import Path

import pytest
import stock
import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from small_systems import shrink_config, write_synthetic_labels

from mmfsod.config.loader import load_config
from mmfsod.data.benchmarks import load_benchmark
from mmfsod.data.formats.coco import write_coco_json
from mmfsod.data.records import LabelSet
from mmfsod.engine.train import train
from mmfsod.storage.model_file import load_model

PAGE = Path(__file__).parents[2] / "docs/extending.md"


@pytest.fixture(autouse=True)
def documented_files(tmp_path, monkeypatch):
    for name, text in re.findall(
        r"```python\n# (\S+)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL
    ):
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_train_documented_custom_split_runs_both_stages(tmp_path):
    (directory := tmp_path / "data").mkdir()
    labels = write_synthetic_labels(directory)
    write_coco_json(directory / "train.json", labels)
    write_coco_json(
        directory / "test.json", LabelSet(labels.classes, write_synthetic_labels(directory, ["blue"]).records)
    )
    classes = []
    for name in ("cells_base.py", "cells.py"):
        cfg = shrink_config(load_config(name))
        classes.append(load_model(train(cfg, load_benchmark(cfg.data)))[1].classes)
    assert classes == [["red", "green"], ["red", "green", "blue"]]


def test_load_config_documented_backbone_and_method_files_apply():
    assert load_config("swapped_base.py").model["backbone"]["arch"] == "vit_small_patch14_dinov2"
    head = load_config("fsce_with_pdc.py").model["roi_head"]
    assert head["type"] == "PDCRoIHead" and head["contrast"]


def test_train_documented_backbone_and_method_reload(tmp_path):
    path = train(shrink_config(load_config("my_method_base.py")), write_synthetic_labels(tmp_path))
    assert json.loads((path.parent / "log.jsonl").read_text().splitlines()[-1])["loss_embedding"] > 0
    assert type(load_model(path)[0].backbone).__name__ == "PatchBackbone"


def test_train_documented_stock_modules_reload(tmp_path):
    path = train(shrink_config(load_config("stock_modules_base.py")), write_synthetic_labels(tmp_path))
    model = load_model(path)[0]
    assert [type(module).__name__ for module in (model.neck, model.roi_head.bbox_sampler)] == [
        "PAFPN",
        "OHEMSampler",
    ]


def test_train_documented_timm_backbone_reloads(tmp_path):
    overrides = {"model.backbone.overrides": dict(layers=(1, 1, 1, 1), channels=(8, 8, 8, 8))}
    path = train(shrink_config(load_config("timm_base.py", overrides)), write_synthetic_labels(tmp_path))
    assert load_model(path)[0].backbone.out_channels == [32] * 4


@pytest.mark.parametrize(
    ("name", "expected_loss"),
    [
        ("hierarchical_sampling", "loss_rpn_cls"),
        ("ternary_rpn", "loss_rpn_contrast"),
        ("roi_contrast", "loss_contrast"),
        ("pdc_head", "loss_pdc_cls"),
        ("imted_head", "loss_cls"),
    ],
)
def test_documented_module_in_stock_faster_rcnn_gives_its_loss(name, expected_loss):
    cfg = stock.load_small_config(overrides={"rpn_head.in_channels": 256} if name == "imted_head" else None)
    cfg.merge_from_dict(Config.fromfile(f"{name}.py").to_dict())
    torch.manual_seed(0)
    model = MODELS.build(cfg.model)
    assert model.parse_losses(stock.run_model(model))[1][expected_loss] > 0
