import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from PIL import Image

from mmfsod.data.records import Record
from mmfsod.data.training_set import TrainingSet
from mmfsod.engine.hooks import progress
from mmfsod.ownership import is_modified, read_manifest
from mmfsod.storage import checkpoint, model_file, provenance
from mmfsod.storage.run_directory import LOCK_FILE

BASE = ("train", "tiny_base.py", "--work-dir", "run")
TUNE = ("train", "tiny.py", "--base", "base", "--work-dir", "run")
RUNS = {
    "base": BASE,
    "fine-tuning": TUNE,
    "prototypes": ("train", "proto_base.py", "--work-dir", "run"),
    "SGD in groups, accumulated, on a cosine": (
        *BASE,
        "--cfg-options",
        "optim_wrapper.optimizer={'type':'SGD','lr':0.01,'momentum':0.9,'weight_decay':0.1}",
        "optim_wrapper.paramwise_cfg={'bias_lr_mult':2}",
        "schedule.milestones=cosine",
        "batch.per_device=1",
    ),
    "cached, with workers": (
        *TUNE,
        "--cfg-options",
        "feature_cache={'max_gb':1,'mirror':True}",
        "batch.workers=1",
    ),
}
pytestmark = pytest.mark.usefixtures("project")
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU adds gradients in no fixed order")


@on_cpu
def test_train_same_seeds_write_identical_file(command):
    command(*TUNE)
    assert Path("run/model.safetensors").read_bytes() == Path("tuned/model.safetensors").read_bytes()
    command(*TUNE, "--work-dir", "other", "--train-seed", 1)
    assert tiny.read_log_rows("other") != tiny.read_log_rows("run")
    assert Path("other/shots.json").read_text() == Path("run/shots.json").read_text()


@pytest.mark.parametrize("name", RUNS)
def test_resume_interrupted_run_equals_uninterrupted(name, command, monkeypatch):
    command(*RUNS[name], "--work-dir", "uninterrupted")
    for step in (1, 3, 5):
        tiny.run_until_interrupted(command, monkeypatch, [*RUNS[name], "--resume"], step)
    assert "resumed at step 4" in command(*RUNS[name], "--resume").err
    assert not Path("run/checkpoint.pt").exists()
    assert [row["lr"] for row in tiny.read_log_rows("run")] == [
        row["lr"] for row in tiny.read_log_rows("uninterrupted")
    ]
    if not torch.cuda.is_available():
        tiny.assert_same_weights("run", "uninterrupted")
        assert tiny.read_log_rows("run") == tiny.read_log_rows("uninterrupted")


@on_cpu
def test_resume_changed_recipe_succeeds_from_config_json(command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, TUNE, 3)
    Path("tiny.py").write_text(Path("tiny.py").read_text() + "schedule = dict(steps=9)\n")
    assert "mmfsod train run/config.json --resume" in command.get_error_message(*TUNE, "--resume")
    Path("run").rename("moved")
    assert "resumed at step 2" in command("train", "moved/config.json", "--resume").err
    assert Path("moved/model.safetensors").read_bytes() == Path("tuned/model.safetensors").read_bytes()


def test_resume_completed_batches_are_not_loaded(command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, TUNE, 5)
    loaded, load = [], TrainingSet.__getitem__
    monkeypatch.setattr(
        TrainingSet, "__getitem__", lambda self, index: loaded.append(index) or load(self, index)
    )
    command(*TUNE, "--resume")
    assert len(loaded) == 2 * 2


def test_resume_changed_settings_error_lists_diff(command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, TUNE, 3)
    assert "--resume" in command.get_error_message(*TUNE)
    message = command.get_error_message(
        *TUNE, "--resume", "--shots", 1, "--cfg-options", "optim_wrapper.optimizer.lr=0.5"
    )
    assert "optim_wrapper.optimizer.lr: 0.01 -> 0.5" in message and "shots.k: 2 -> 1" in message
    command("train", "tiny_base.py", "--work-dir", "other", "--train-seed", 1)
    assert "base_checksum" in command.get_error_message(*TUNE, "--resume", "--base", "other")
    moved = command(*TUNE, "--resume", "--data-root", "data", "--cfg-options", "log_every=2")
    assert "resumed at step 2" in moved.err


@pytest.mark.parametrize(("run", "cause"), [(BASE, "other labels"), (TUNE, "training boxes differ")])
def test_resume_changed_labels_are_rejected(run, cause, command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, run, 3)
    labels = json.loads(Path("data/train.json").read_text())
    for annotation in labels["annotations"]:
        annotation["bbox"][0] += 1
    Path("data/train.json").write_text(json.dumps(labels))
    assert cause in command.get_error_message(*run, "--resume", "--data-root", "data")


@pytest.mark.parametrize("run", [BASE, TUNE])
def test_resume_changed_image_is_rejected(run, command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, run, 3)
    for path in Path("data").glob("train*.png"):
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    assert "other images" in command.get_error_message(*run, "--resume", "--data-root", "data")


def test_compute_images_checksum_beyond_byte_limit_covers_heads_and_sizes(monkeypatch):
    monkeypatch.setattr(provenance, "MAX_HASHED_BYTES", 4)
    checksums = set()
    for content in (b"12345678", b"02345678", b"123456789"):
        Path("image.png").write_bytes(content)
        checksums.add(provenance.compute_images_checksum([Record("image.png", Path("image.png"), 1, 1)]))
    assert len(checksums) == 3


def test_resume_edited_config_allows_paths_and_rejects_hyperparameters(command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, TUNE, 3)
    path = Path("run/config.json")
    config = json.loads(path.read_text())
    config["data"]["root"] = "data"
    path.write_text(json.dumps(config | {"train_seed": 5}))
    assert "train_seed: 0 -> 5" in command.get_error_message("train", path, "--resume")
    path.write_text(json.dumps(config))
    assert "resumed at step 2" in command("train", path, "--resume").err


def test_write_log_after_resume_rewrites_once_then_appends(command, monkeypatch):
    run = (*BASE, "--resume", "--cfg-options", "log_every=1")
    tiny.run_until_interrupted(command, monkeypatch, run, 3)
    with Path("run/log.jsonl").open("a") as file:
        file.write('{"step": 4, "l')
    rewritten_paths, write_text = [], progress.write_text
    monkeypatch.setattr(
        progress, "write_text", lambda path, text: rewritten_paths.append(path) or write_text(path, text)
    )
    command(*run)
    assert [row["step"] for row in tiny.read_log_rows("run")] == [1, 2, 3, 4, 5, 6]
    assert len(rewritten_paths) == 1
    assert "log.jsonl" in read_manifest(Path("run")) and not is_modified(Path("run/log.jsonl"))


def test_resume_changed_frozen_weights_are_rejected(command, monkeypatch):
    run = (*BASE, "--cfg-options", "model.frozen=[backbone]", "model.backbone.pretrained=vit.pth")
    torch.save(tiny.build_tiny_detector().backbone.vit.state_dict(), "vit.pth")
    tiny.run_until_interrupted(command, monkeypatch, run, 3)
    torch.save({name: tensor * 2 for name, tensor in torch.load("vit.pth").items()}, "vit.pth")
    assert "other backbone weights" in command.get_error_message(*run, "--resume")


def test_train_finished_model_is_not_overwritten(command):
    def read_files():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("base").iterdir()}

    before, again = read_files(), ("train", "tiny_base.py", "--work-dir", "base")
    assert "finished model" in command.get_error_message(*again)
    assert "already finished" in command(*again, "--resume").err
    assert "schedule.steps: 6 -> 5" in command.get_error_message(
        *again, "--resume", "--cfg-options", "schedule.steps=5"
    )
    assert "other settings" in command.get_error_message(*TUNE, "--work-dir", "base", "--resume")
    assert read_files() == before


@pytest.mark.parametrize("name", ["config.json", "shots.json", "log.jsonl", "checkpoint.pt"])
def test_train_user_file_with_run_file_name_is_kept(command, name):
    content = '{"step": 1, "lr": 0.1, "recipe": "mine"}\n'
    Path("data", name).write_text(content)
    assert f"{name} that is not from a run" in command.get_error_message(
        *TUNE, "--work-dir", "data", "--resume"
    )
    assert Path("data", name).read_text() == content


def test_train_locked_directory_is_rejected(command):
    Path("run").mkdir()
    hold = f"import fcntl; f = open('run/{LOCK_FILE}', 'w'); fcntl.flock(f, fcntl.LOCK_EX); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert "Another run" in command.get_error_message(*BASE)
        other.kill()
    command(*BASE)


@pytest.mark.parametrize("factor", [1e12, 1e30])
def test_train_divergence_stops_with_finite_checkpoint(factor, command):
    options = ["schedule.milestones=[2]", f"schedule.gamma={factor}", "log_every=50"]
    assert "NaN" in command.get_error_message(*BASE, "--cfg-options", *options)
    content = checkpoint.load_checkpoint(Path("run/checkpoint.pt"))
    assert content["step"] == 2 and all(tensor.isfinite().all() for tensor in content["model"].values())
    assert not Path("run/model.safetensors").exists()


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_train_full_disk_preserves_previous_checkpoint(command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, BASE, 3)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda content, file: raise_disk_full(file.write(b"PK")))
        patch.setattr(model_file, "save", raise_disk_full)
        log = command(*BASE, "--resume", status=1).err
    assert (
        "checkpoint of step 4 was not written" in log
        and f"Failed to write {Path('run/model.safetensors')}" in log
    )
    assert sorted(path.name for path in Path("run").iterdir()) == [
        ".mmfsod.sha256",
        "checkpoint.pt",
        "config.json",
        "log.jsonl",
    ]
    assert "resumed at step 2" in command(*BASE, "--resume").err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content.update(format_version=2), "Upgrade"),
        (lambda content: content.update(step=3), "damaged"),
        (lambda content: content["model"]["neck.reduce.bias"].add_(1), "damaged"),
        (None, "damaged"),
    ],
)
def test_resume_damaged_or_newer_checkpoint_is_rejected(damage, cause, command, monkeypatch):
    tiny.run_until_interrupted(command, monkeypatch, BASE, 3)
    path = Path("run/checkpoint.pt")
    if damage:
        content = torch.load(path)
        damage(content)
        torch.save(content, path)
    else:
        path.write_bytes(path.read_bytes()[:-500])
    message = command.get_error_message(*BASE, "--resume")
    assert str(path) in message and cause in message
