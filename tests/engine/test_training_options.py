"""MMDetection's training options: schedulers, `load_from`, `--resume PATH` and others."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import tiny
import torch

from mmfsod.models import FewShotRCNN
from mmfsod.storage.model_file import read_model_info

BASE = ("train", "tiny_base.py", "--work-dir", "run", "--cfg-options")
pytestmark = pytest.mark.usefixtures("project")
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU adds gradients in no fixed order")


def read_rates(run="run"):
    return [row["lr"] for row in tiny.read_log_rows(run)]


@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        (dict(type="ExponentialLR", gamma=0.5, by_epoch=False), [1, 0.5, 0.25, 0.125, 1 / 16, 1 / 32]),
        ([dict(type="MultiStepLR", milestones=[1])], [1, 1, 1, 0.1, 0.1, 0.1]),  # 9 images, 3 in a step.
        ([dict(type="StepLR", step_size=1, convert_to_iter_based=True)], [1, 1, 1, 0.1, 0.1, 0.1]),
        ([dict(type="OneCycleLR", eta_max=0.25, total_steps=6, pct_start=0.5, by_epoch=False)], [1, 13, 25]),
    ],
)
def test_param_scheduler_replaces_schedule_and_resumes(scheduler, factors, command, monkeypatch):
    run = (*BASE, f"param_scheduler={scheduler}", "batch.total=3", "--resume")
    tiny.run_until_interrupted(command, monkeypatch, run, 2)
    command(*run)
    assert read_rates()[: len(factors)] == pytest.approx([0.01 * factor for factor in factors])


def test_param_scheduler_plateau_follows_validation(command):
    scheduler = dict(type="ReduceOnPlateauLR", monitor="AP", rule="greater", patience=0, threshold=200.0)
    run = (*BASE, f"param_scheduler={scheduler | dict(threshold_rule='abs')}")
    assert "val_interval" in command.get_error_message(*run)
    command(*run, "val_interval=2")
    assert read_rates() == pytest.approx([0.01] * 4 + [0.001] * 2)


@pytest.mark.parametrize(
    ("options", "ratio"),
    [
        (["batch.total=4", "--auto-scale-lr"], 2),
        (["auto_scale_lr={'enable':True,'base_batch_size':8}"], 0.25),
        (["auto_scale_lr.base_batch_size=8"], 1),
    ],
)
def test_auto_scale_lr_scales_by_total_batch(options, ratio, command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, (*BASE, *options), 3)
    command("train", "--resume", "run")
    assert read_rates() == pytest.approx([rate * ratio for rate in read_rates("base")])


@pytest.mark.parametrize("clip_grad", [{}, {"clip_grad": None}])
def test_clip_grad_override_limits_update(clip_grad, command):
    optim_wrapper = dict(_delete_=True, optimizer=dict(type="SGD", lr=1.0), **clip_grad)
    schedule = dict(steps=1, warmup=0)
    tiny.write_config(Path("sgd.py"), _base_="tiny_base.py", optim_wrapper=optim_wrapper, schedule=schedule)
    for name, option in {"run": "clip_grad.max_norm=0.05", "initial": "optimizer.lr=0"}.items():
        command("train", "sgd.py", "--work-dir", name, "--cfg-options", f"optim_wrapper.{option}")
    after, before = tiny.load_weights("run"), tiny.load_weights("initial")
    norm = torch.nn.utils.get_total_norm([after[name].float() - before[name].float() for name in after])
    assert norm == pytest.approx(0.05, rel=1e-3)


def test_loop_sums_lists_and_prefixed_losses(command, monkeypatch):
    def add_losses(model, *arguments, original=FewShotRCNN.loss):
        return original(model, *arguments) | {
            "s0.loss_cls": [torch.ones(2), torch.ones(())],
            "acc": torch.ones(1),
        }

    monkeypatch.setattr(FewShotRCNN, "loss", add_losses)
    command(*BASE, "schedule.steps=1")
    assert tiny.read_log_rows("run")[0]["loss"] == pytest.approx(tiny.read_log_rows("base")[0]["loss"] + 2)


def test_load_from_copies_matching_tensors_and_names_others(command):
    options = ["optim_wrapper.optimizer.lr=0", "schedule.steps=1", "data.base=green,red"]
    log = command(*BASE, "load_from=base", *options, "model.roi_head.contrast.dim=4").err
    loaded, base = tiny.load_weights("run"), tiny.load_weights("base")
    assert "initial weights: roi_head.contrast" in log
    assert all(torch.equal(loaded[name], base[name]) for name in base if not name.startswith("roi_head"))
    name = "roi_head.bbox_head.fc_cls.weight"
    assert torch.equal(loaded[name], base[name][[1, 0, 2]])
    assert "base_checksum" in command.get_error_message(*BASE, *options, "--resume")


@on_cpu
def test_load_from_in_fine_tuning_names_base_model(command):
    command("train", "tiny.py", "--work-dir", "run", "--cfg-options", "load_from=base")
    tiny.assert_same_weights("run", "tuned")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["load_from=tuned"], "novel classes blue"),
        (["load_from=base", "val_interval=2"], "validation images"),
        (["load_from=tiny.py"], "mmfsod convert"),
        (["param_scheduler={'type':'StepLR','stepsize':2}"], "Did you mean 'step_size'"),
        (["schedule.steps=6", "--resume", "nowhere"], "no run"),
        (["schedule.steps=6", "--resume", "base/model.safetensors"], "load_from"),
        (["schedule.steps=6", "--resume", "base"], "Raise schedule.steps"),
    ],
)
def test_train_invalid_option_error_gives_cause(options, cause, command):
    assert cause in command.get_error_message(*BASE, *options)


@on_cpu
def test_resume_path_continues_that_checkpoint(command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, BASE[:-1], 3)
    shutil.copy("run/checkpoint.pt", "step2.pt")
    shutil.copytree("run", "again")
    commands = {
        "copy": ["tiny_base.py", "--resume", "step2.pt", "--work-dir", "copy"],
        "run": ["tiny_base.py", "--resume", "run/checkpoint.pt"],
        "again": ["--resume", "tiny_base.py", "--work-dir", "again"],
    }
    assert "train_seed" in command.get_error_message("train", *commands["copy"], "--train-seed", 1)
    for name, arguments in commands.items():
        assert "resumed at step 2" in command("train", *arguments).err
        tiny.assert_same_weights(name, "base")
        assert tiny.read_log_rows(name) == tiny.read_log_rows("base")
    assert "already holds a run" in command.get_error_message("train", *commands["copy"])


@on_cpu
def test_extend_run_with_checkpoint_equals_longer_run(command):
    options = ["keep_last=1", "custom_hooks=[{'type':'EMAHook','momentum':0.3}]"]
    longer = [*options, "schedule.steps=9", "schedule.milestones=[5,8]"]
    command(*BASE, *longer, "--work-dir", "whole")
    command(*BASE, *options)
    command(*BASE, *longer, "--resume", "run", "--work-dir", "elsewhere")
    assert "resumed at step 6" in command(*BASE, *longer, "--resume").err
    for name in ("run", "elsewhere"):
        assert Path(name, "model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
        assert tiny.read_log_rows(name) == tiny.read_log_rows("whole")


def test_extend_run_without_checkpoint_keeps_model_and_follows_new_schedule(command):
    command("test", "tiny_base.py", "base")
    files = {name: Path("base", name).read_bytes() for name in ("model.safetensors", "metrics.json")}
    rows = tiny.read_log_rows("base")
    run = ("train", "--resume", "base", "--cfg-options", "schedule.steps=8", "schedule.milestones=[7]")
    assert "train_seed" in command.get_error_message(*run, "train_seed=1")
    labels = json.loads(Path("data/train.json").read_text())
    Path("data/train.json").write_text(json.dumps(labels | {"annotations": labels["annotations"][1:]}))
    assert "boxes: 12 -> 11" in command.get_error_message(*run, "data.root=data")
    assert "optimizer's and hooks' state starts again" in command(*run).err
    assert tiny.read_log_rows("base")[:6] == rows and read_rates("base")[6:] == pytest.approx([0.01, 0.001])
    assert {name: Path("base/finished_6", name).read_bytes() for name in files} == files
    assert not Path("base/metrics.json").exists()
    assert read_model_info(Path("base/model.safetensors")).provenance["steps"] == 8
    # Two steps of Adam move a weight by at most about the sum of their rates.
    tiny.assert_same_weights("base", "base/finished_6", tolerance=0.02)


@on_cpu
def test_resume_with_mixing_transforms_and_workers_is_exact(command, monkeypatch):
    pipeline = [
        dict(type="CachedMosaic", img_scale=(32, 32)),
        dict(type="RandomAffine", border=(-8, -8)),
        dict(type="MixUp", img_scale=(48, 48)),
        dict(type="PhotoMetricDistortion"),
    ]
    run = (*BASE, f"train_pipeline={pipeline}")
    command(*run, "--work-dir", "whole")
    tiny.run_until_interrupted(command, monkeypatch, run, 3)
    command(*run, "batch.workers=1", "--resume")
    tiny.assert_same_weights("run", "whole")
    assert tiny.read_log_rows("run") != tiny.read_log_rows("base")


def test_test_command_pickle_output_matches_predictions(command, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "")
    monkeypatch.delenv("LOCAL_RANK")
    for _ in range(2):
        command("test", "tiny.py", "tuned", "--out", "results.pkl", "--local-rank", 0)
    assert os.environ["LOCAL_RANK"] == "0"
    results = pickle.loads(Path("results.pkl").read_bytes())
    scores = [score for result in results for score in result["pred_instances"]["scores"].tolist()]
    predictions = json.loads(Path("tuned/predictions.json").read_text())
    assert scores and scores == pytest.approx([entry["score"] for entry in predictions], abs=1e-4)
    assert [len(result["gt_instances"]["labels"]) for result in results] == [2] * 5
    Path("mine.pkl").write_text("mine")
    assert "not from mmfsod" in command.get_error_message("test", "tiny.py", "tuned", "--out", "mine.pkl")
