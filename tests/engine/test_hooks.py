"""mmengine's hooks in `FewShotRunner`."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.registry import HOOKS

from mmfsod.storage.model_file import read_model_info

BASE = ("train", "tiny_base.py", "--work-dir", "run", "--cfg-options")
TUNE = ("train", "tiny.py", "--base", "base", "--work-dir", "run", "--cfg-options")
EMA = "custom_hooks=[{'type':'EMAHook','momentum':0.3}]"
pytestmark = pytest.mark.usefixtures("project")
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU adds gradients in no fixed order")
events, snapshots = [], []


@HOOKS.register_module(force=True)
class RecordingHook(Hook):
    """Records its events, and has state in the checkpoint and in the message hub."""

    def __init__(self, unsafe=False):
        self.unsafe, self.losses = unsafe, np.zeros(0)

    def __getattribute__(self, name):
        if name in Hook.stages and not (events and events[-1] == name):
            events.append(name)
        return super().__getattribute__(name)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses = np.append(self.losses, runner.message_hub.get_scalar("train/loss").current())
        runner.message_hub.update_info("calls", runner.message_hub.get_info("calls", 0) + 1)
        assert runner.model.training and runner.cfg.batch.total == 2
        runner.model.eval()
        snapshots.append(runner.detector.neck.reduce.bias.detach().cpu().clone())

    def before_save_checkpoint(self, runner, checkpoint):
        assert (
            checkpoint["meta"]["iter"] == len(self.losses) and "neck.reduce.bias" in checkpoint["state_dict"]
        )
        checkpoint["meta"]["losses"] = Path() if self.unsafe else self.losses

    def after_load_checkpoint(self, runner, checkpoint):
        self.losses = checkpoint["meta"]["losses"]
        assert isinstance(self.losses, np.ndarray)

    def after_train(self, runner):
        mean = runner.message_hub.get_scalar("train/loss").mean()
        runner.logger.info(f"state: {runner.message_hub.get_info('calls')} {self.losses.sum()} {mean}")
        print_log("from print_log", "current")


def test_hook_events_follow_mmengine_order(command):
    events.clear()
    command(*BASE, "custom_hooks=[{'type':'RecordingHook'}]", "schedule.steps=1", "val_interval=1")
    assert list(dict.fromkeys(events)) == [
        "before_run", "before_train", "before_train_epoch", "before_train_iter", "after_train_iter",
        "before_val", "before_val_epoch", "before_val_iter", "after_val_iter", "after_val_epoch", "after_val",
        "before_save_checkpoint", "after_train_epoch", "after_train", "after_run",
    ]  # fmt: skip


@on_cpu
def test_hook_state_resumes_exactly(command, monkeypatch):
    run = (*BASE, "custom_hooks=[{'type':'RecordingHook'}]", "--resume")
    expected = command(*run, "--work-dir", "whole").err
    tiny.run_until_interrupted(command, monkeypatch, run, 5)
    torch.load("run/checkpoint.pt", weights_only=True)
    (line,) = (line for line in expected.splitlines() if line.startswith("state: 6 "))
    assert line in command(*run).err and "from print_log" in expected
    tiny.assert_same_weights("run", "base")


def test_hook_object_in_checkpoint_error_names_key(command):
    message = command.get_error_message(*BASE, "custom_hooks=[{'type':'RecordingHook','unsafe':True}]")
    assert "Path into checkpoint.meta.losses" in message


def test_ema_hook_model_file_holds_moving_average(command):
    snapshots.clear()
    command(*BASE, "custom_hooks=[{'type':'EMAHook','momentum':0.3},{'type':'RecordingHook'}]")
    average = snapshots[0]
    for weights in snapshots[1:]:
        average = 0.7 * average + 0.3 * weights
    assert not torch.allclose(average, snapshots[-1])
    torch.testing.assert_close(tiny.load_weights("run")["neck.reduce.bias"], average)


@on_cpu
@pytest.mark.parametrize(
    "run",
    [
        (*BASE, EMA, "val_interval=2"),
        (*TUNE, EMA, "feature_cache.max_gb=1"),
        (
            *TUNE,
            "custom_hooks=[{'type':'EMAHook','ema_type':'ExpMomentumEMA','gamma':2,'update_buffers':True}]",
        ),
        ("train", "proto_base.py", "--work-dir", "run", "--cfg-options", EMA, "val_interval=4"),
    ],
)
def test_ema_hook_resumes_bit_for_bit(run, command, monkeypatch):
    command(*run, "--work-dir", "whole")
    for step in (3, 5):
        tiny.run_until_interrupted(command, monkeypatch, [*run, "--resume"], step)
    assert "resumed at step 4" in command(*run, "--resume").err
    for path in Path("whole").rglob("model.safetensors"):
        assert path.read_bytes() == Path("run", path.relative_to("whole")).read_bytes()
    assert tiny.read_log_rows("run") == tiny.read_log_rows("whole")


def test_logger_hook_prints_losses_and_scores(command):
    log = command(*BASE, "custom_hooks=[{'type':'LoggerHook','interval':1}]", "val_interval=6").err
    loss = tiny.read_log_rows("run")[0]["loss"]
    (line,) = (line for line in log.splitlines() if line.startswith("Iter(train) [1/6]"))
    assert f" loss: {loss:.4f}" in line and "lr: 1.0000e-03" in line and "eta:" in line
    assert any(line.startswith("Iter(val)") and "AP50:" in line for line in log.splitlines())


def test_early_stopping_hook_stops_at_same_step_after_resume(command, monkeypatch):
    hook = "{'type':'EarlyStoppingHook','monitor':'AP','rule':'greater','patience':3,'min_delta':200}"
    run = (*BASE, f"custom_hooks=[{hook}]", "val_interval=1", "--resume")
    tiny.run_until_interrupted(command, monkeypatch, run, 3)
    command(*run)
    provenance = read_model_info(Path("run/model.safetensors")).provenance
    assert (provenance["steps"], provenance["scheduled_steps"]) == (4, 6)
    assert "already finished" in command(*run).err


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ("{'type':'CheckpointHook'}", "keep_last"),
        ("{'type':'YOLOXModeSwitchHook'}", "between epochs"),
        ("{'type':'EarlyStoppingHook','monitor':'AP'}", "val_interval"),
        ("{'type':'EMAHook','begin_iter':7}", "begin_iter"),
    ],
)
def test_hook_without_effect_is_rejected(hook, cause, command):
    assert cause in command.get_error_message(*BASE, f"custom_hooks=[{hook}]")


def test_stock_checking_hooks_leave_weights_unchanged(command):
    names = (
        "CheckInvalidLossHook",
        "EmptyCacheHook",
        "SyncBuffersHook",
        "IterTimerHook",
    )
    command(*BASE, f"custom_hooks={[dict(type=name) for name in names]}")
    tiny.assert_same_weights("run", "base", 1e-3 if torch.cuda.is_available() else 0)
