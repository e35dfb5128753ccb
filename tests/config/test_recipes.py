import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from small_systems import CLASSES, shrink_config, write_synthetic_labels

from mmfsod.cli._options import parse_option
from mmfsod.config.loader import load_config
from mmfsod.config.recipes import CONFIG_DIRECTORY, list_recipes, read_recipe_summary
from mmfsod.data.images import read_image
from mmfsod.data.training_set import build_inference_example
from mmfsod.engine.loops import StepLoop
from mmfsod.engine.train import train
from mmfsod.inference.predictor import detect_image
from mmfsod.storage.model_file import load_model
from mmfsod.storage.provenance import DESCRIPTIONS

DOCS = Path(__file__).parents[2] / "docs"
RECIPES = [name for name in list_recipes() if not name.endswith("shot")]
EXPERIMENTS = [name for name in list_recipes() if name.endswith("shot")]
BACKBONES = sorted(path.stem for path in (CONFIG_DIRECTORY / "_base_/backbones").glob("*.py"))


class Trainer:
    """Trains a config for one checked step. Configs that reduce to the same small model share a run."""

    def __init__(self, directory):
        self.directory, self.models = directory, {}

    def __call__(self, cfg):
        cfg = shrink_config(cfg)
        if cfg.stage == "finetune":
            cfg = cfg.replace({"base_model": self(load_config(cfg.base_recipe))})
        key = json.dumps([cfg.stage, cfg.model, cfg.base_model, cfg.train_pipeline], sort_keys=True)
        if key not in self.models:
            cfg = cfg.replace({"work_dir": self.directory / f"run{len(list(self.directory.iterdir()))}"})
            self.models[key] = self.step_and_predict(cfg)
        return self.models[key]

    def step_and_predict(self, cfg):
        labels = write_synthetic_labels(self.directory, CLASSES if cfg.stage == "finetune" else CLASSES[:2])
        before, gradients = {}, {}
        accumulate = StepLoop.accumulate_gradients

        def record_gradients(loop, examples):
            model = loop.runner.model
            before.update({name: tensor.cpu().clone() for name, tensor in model.state_dict().items()})
            outputs = accumulate(loop, examples)
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    assert parameter.grad is not None and parameter.grad.isfinite().all(), name
                    gradients[name] = parameter.grad.clone()
            optimized = {p for group in loop.runner.optim_wrapper.param_groups for p in group["params"]}
            assert optimized >= {p for p in model.parameters() if p.requires_grad}
            return outputs

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(StepLoop, "accumulate_gradients", record_gradients)
            path = train(cfg, labels)
        model, info = load_model(path)
        changed = {name for name, tensor in model.state_dict().items() if not tensor.equal(before[name])}
        frozen = tuple(f"{name}." for name in cfg.model.get("frozen", ()))
        assert not [name for name in (*changed, *gradients) if name.startswith(frozen)]
        # A batch norm that trains also moves its statistics, and prototypes are measured, not trained.
        changed = {name for name in changed if name in gradients or not name.startswith("roi_head.scorer.")}
        trained_modules = {name.rpartition(".")[0] for name in gradients}
        assert {name.rpartition(".")[0] for name in changed} <= trained_modules
        for prefix in ("backbone.", "neck.", "rpn_head.", "roi_head."):
            assert prefix in frozen or any(
                gradients[name].any() for name in changed & gradients.keys() if name.startswith(prefix)
            )

        detections = detect_image(
            model, build_inference_example(read_image(labels.records[0].path), info.test_size)
        )
        assert (
            len(detections.boxes)
            and np.isfinite(detections.boxes).all()
            and np.isfinite(detections.scores).all()
        )
        return path


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return Trainer(tmp_path_factory.mktemp("recipes"))


@pytest.mark.parametrize("recipe", RECIPES + EXPERIMENTS)
def test_train_each_recipe_updates_weights_and_predicts(trainer, recipe):
    cfg = load_config(recipe)
    assert cfg.model["backbone"]["pretrained"] in {None, *DESCRIPTIONS}
    assert recipe in EXPERIMENTS or read_recipe_summary(list_recipes()[recipe])
    if match := re.fullmatch(r"(.+?)(?:_split(\d))?_(\d+)shot", recipe):
        flags = {"shots.k": int(match[3])} | ({"data.split": int(match[2])} if match[2] else {})
        assert cfg == load_config(match[1], flags | {"recipe": recipe})
    assert trainer(cfg).is_file()


def test_train_fsce_one_shot_updates_only_last_layers(trainer):
    model, _ = load_model(trainer(load_config("fsce_r101_voc", {"shots.k": 1})))
    trained = {name.rpartition(".")[0] for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {f"roi_head.bbox_head.{name}" for name in ("shared_fcs.1", "fc_cls", "fc_reg")}


def list_documented_overrides():
    """The table rows under each heading of the form "Ablations of `RECIPE`"."""
    for section in (DOCS / "methods.md").read_text(encoding="utf-8").split("\n#"):
        if heading := re.match(r"#* Ablations of `(.+)`", section):
            for options in re.findall(r"^\|.*?`([^`]*=[^`]*)`", section, flags=re.MULTILINE):
                yield heading[1], options


@pytest.mark.parametrize(("recipe", "options"), list(list_documented_overrides()))
def test_train_documented_ablation_changes_model(trainer, recipe, options):
    cfg = load_config(recipe, dict(map(parse_option, options.split())))
    assert cfg.model != load_config(recipe).model
    assert trainer(cfg).is_file()


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("recipe", ["htrpn_r18_voc", "pdc_vit-s_voc"])
def test_load_config_listed_backbone_file_replaces_backbone(trainer, tmp_path, recipe, backbone):
    for stage, extra_line in (("_base", ""), ("", "base_recipe = 'mine_base.py'")):
        (tmp_path / f"mine{stage}.py").write_text(
            f"_base_ = ['mmfsod::{recipe}{stage}', 'mmfsod::_base_/backbones/{backbone}.py']\n" + extra_line
        )
    cfg = load_config(tmp_path / "mine.py")
    width = {"r18": 512, "r50": 2048, "r101": 2048}.get(backbone, 384 if backbone.endswith("s") else 768)
    with torch.device("meta"):
        from mmdet.registry import MODELS

        assert MODELS.build(cfg.model["backbone"]).out_channels[-1] == width
    assert trainer(cfg).is_file()


def test_load_config_merge_pop_line_has_no_effect(tmp_path):
    path, bases = (
        tmp_path / "mine.py",
        "_base_ = ['mmfsod::htrpn_r18_voc', 'mmfsod::_base_/backbones/r50.py']",
    )
    path.write_text(bases)
    expected = load_config(path)
    path.write_text(f"{bases}\n_base_.merge(_base_.pop('backbone'))")
    assert load_config(path) == expected and expected.model["backbone"]["depth"] == 50


def test_config_directory_total_lines_below_limit():
    assert sum(len(path.read_text().splitlines()) for path in CONFIG_DIRECTORY.rglob("*.py")) < 1500
