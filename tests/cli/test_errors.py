"""Each invalid input ends in one short message that names its cause, and exit status 1."""

import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import save_file

from mmfsod.cli import doctor
from mmfsod.config.loader import load_config
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.storage.run_directory import get_run_directory

BASE = ("train", "tiny_base.py", "--work-dir", "run")
pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("schedule.stpes=3", "Did you mean 'steps'?"),
        ("shedule.steps=3", "Did you mean 'schedule'?"),
        ("schedule.steps", "KEY=VALUE"),
        ("schedule.steps=many", "whole number"),
        ("schedule.milestones=4", "list of steps"),
        ("schedule.gamma=half", "schedule.gamma"),
        ("batch.workers=-1", "batch.workers"),
        ("model.rpn_head.potental_thr=0.5", "potental_thr"),
        ("model.neck.type=Pyramid", "'Pyramid'"),
        ("model.backbone.arch=vit_tiniest", "vit_tiniest"),
        ("train_pipeline.0.long_sid=40", "long_sid"),
        ("optim_wrapper.optimizer.lrr=1", "lrr"),
        ("optim_wrapper.accumulative_counts=2", "batch.total"),
        ("test_size.long_sid=40", "long_sid"),
        ("offsets.min_iou=70", "at most 1"),
        ("stage=fine-tune", "'finetune'"),
        ("precision=half", "float32"),
        ("model.test_cfg.rcnn.nms.iou_treshold=1", "Did you mean 'iou_threshold'?"),
        ("chekpoint_every=1", "Did you mean 'checkpoint_every'?"),
        ("data.novle=red", "data.novle"),
        ("feature_cache=True", "feature_cache"),
        ("custom_hooks=[{'type':'NoSuchHook'}]", "NoSuchHook"),
        ("vis_backends=[{'type':'Tensorboard'}]", "Tensorboard"),
    ],
)
def test_train_invalid_option_fails_before_first_step(option, cause, command):
    assert cause in command.get_error_message(*BASE, "--cfg-options", option)
    assert not Path("run/log.jsonl").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model = dict(", "SyntaxError"),
        ("model = dict()", "Inherit a recipe"),
        ("_base_ = 'mmfsod::nothing'", "neither a config file nor a recipe"),
        ("_base_ = 'tiny_base.py'\nbatch = dict(totl=4)", "Did you mean 'total'?"),
        ("_base_ = 'tiny_base.py'\ntrain_cfg = dict(max_iters=4)", "Use schedule"),
        ("_base_ = 'tiny_base.py'\nstage = 'finetune'\nshots = dict(k=1, seed=0)", "--base MODEL"),
    ],
)
def test_train_invalid_config_file_error_names_cause(text, cause, command):
    Path("user.py").write_text(text)
    assert cause in command.get_error_message("train", "user.py")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "proto_dinov2_voc"], "Did you mean proto_dinov2-s_voc?"),
        (["train", "proto_dinov2-s_voc_base", "--data-root", "nowhere"], "nowhere"),
        ([*BASE, "--data-root", "nowhere"], "nowhere"),
        ([*BASE, "--years", 2007], "no data.years"),
        ([*BASE, "--split", 2], "no data.split"),
        ([*BASE, "--base", "base"], "--base is for fine-tuning"),
        ([*BASE, "--shots", 1], "--shots is for fine-tuning"),
        ([*BASE, "--lists", "data"], "--lists is for fine-tuning"),
        ([*BASE, "--seed", 1], "--train-seed"),
        ([*BASE, "--launcher", "slurm"], "srun"),
        ([*BASE, "--work-dir", "tiny.py"], "tiny.py"),
        (["train", "tiny.py", "--base", "base", "--shots", 99], "99"),
        (["test", "tiny.py", "data"], "no model at"),
        (["test", "tiny.py", "tuned", "--cfg-options", "model.test_cfg.rcnn.score_th=1"], "'score_thr'"),
    ],
)
def test_main_invalid_argument_error_names_cause(arguments, cause, command, monkeypatch):
    monkeypatch.delenv("SLURM_PROCID", raising=False)
    assert cause in command.get_error_message(*arguments)


def test_train_years_on_coco_is_rejected(command):
    data = dict(_delete_=True, benchmark="coco", root="data")
    tiny.write_config(Path("coco.py"), _base_="tiny_base.py", data=data)
    assert "coco benchmark has no data.years" in command.get_error_message(
        "train", "coco.py", "--years", 2007
    )


def test_load_config_overrides_select_and_replace_table_entries():
    by_shots = {1: dict(total=1, per_device=1, workers=0), 10: dict(total=8, per_device=2, workers=0)}
    settings = dict(batch=dict(_delete_=True, by_shots=by_shots), data=dict(split=1))
    log_every = dict(_delete_=True, by_split={1: 10, 2: dict(by_shots={1: 20, 5: 30})})
    path = tiny.write_config(Path("user_split1_1shot.py"), _base_="tiny.py", log_every=log_every, **settings)
    assert load_config(path).log_every == 10
    cfg = load_config(path, {"batch.per_device": 4, "shots.k": 30, "data.split": 2})
    assert (cfg.batch.model_dump(), cfg.log_every) == (dict(total=8, per_device=4, workers=0), 30)
    assert get_run_directory(cfg).name == "user_split1_1shot_split2_30shot_seed0"


def test_read_model_info_newer_or_truncated_file_is_rejected(command):
    tiny.rewrite_model("tuned", {"format_version": 2})
    assert "Upgrade" in command.get_error_message("test", "tiny.py", "tuned")
    path = Path("base/model.safetensors")
    content = path.read_bytes()
    for size in (0, 100, len(content) - 1):
        path.write_bytes(content[:size])
        assert f"{path} is cut off" in command.get_error_message("test", "tiny.py", "base")


def test_train_unreachable_hub_uses_local_weights_directory(command, monkeypatch):
    def raise_connection_error(*arguments):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    run = (*BASE, "--cfg-options", "model.backbone.pretrained=tests/tiny-vit", "model.frozen=[backbone]")
    assert "DIR/tests/tiny-vit/ and set MMFSOD_WEIGHTS=DIR" in command.get_error_message(*run)

    file = Path("weights/tests/tiny-vit/model.safetensors")
    file.parent.mkdir(parents=True)
    tensors = {
        name: t.contiguous() for name, t in tiny.build_tiny_detector().backbone.vit.state_dict().items()
    }
    save_file(tensors, file)
    monkeypatch.setenv("MMFSOD_WEIGHTS", "weights")
    command(*run)
    assert not any(name.startswith("backbone") for name in tiny.load_weights("run"))
    command("test", "tiny_base.py", "run")
    save_file({name: tensor * 2 for name, tensor in tensors.items()}, file)
    assert "other backbone weights" in command.get_error_message("test", "tiny_base.py", "run")


def truncate_file(path):
    """Keep the header intact, so that only decoding fails."""
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize("workers", [0, 1])
def test_train_unreadable_image_error_names_file(workers, command):
    truncate_file(Path("data/train4.png"))
    options = ["--data-root", "data", "--cfg-options", f"batch.workers={workers}", "schedule.steps=16"]
    assert "train4.png cannot be read" in command.get_error_message(*BASE, *options)
    assert not Path("run/model.safetensors").exists()


@pytest.mark.parametrize(
    "damage", [truncate_file, Path.unlink, lambda path: Image.new("RGB", (9, 99)).save(path)]
)
def test_test_command_damaged_image_writes_no_metrics(damage, command):
    damage(Path("data/test3.png"))
    assert "test3.png" in command.get_error_message("test", "tiny.py", "tuned", "--data-root", "data")
    assert not Path("tuned/metrics.json").exists()


def test_train_out_of_memory_error_names_batch_size(command, monkeypatch):
    def loss(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FewShotRCNN, "loss", loss)
    assert "batch.per_device=2" in command.get_error_message(*BASE)


def test_train_missing_tensorboard_error_includes_hint(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    option = "vis_backends=[{'type':'TensorboardVisBackend'}]"
    assert "pip install" in command.get_error_message(*BASE, "--cfg-options", option)


def test_doctor_wrong_version_and_missing_data_fail(command, monkeypatch):
    shutil.rmtree("data")
    checks = ["versions", "ops", "device", "precision", "data"]
    assert [line.split()[:2] for line in command("doctor").out.splitlines()] == [["ok", c] for c in checks]
    monkeypatch.setitem(doctor.PINNED_VERSIONS, "mmdet", "9.9")
    report = command("doctor", "--data-root", "nowhere", status=1).out
    assert report.count("FAIL") == 2 and "pip install mmdet==9.9" in report and "mmfsod prepare" in report


def test_doctor_real_data_reports_image_counts(command, real_data):
    assert "VOC2007 test: " in command("doctor", "--data-root", real_data / "voc07-mini").out
