"""The training log, and NaN detection."""

import json
import logging
import math
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import all_reduce, get_world_size, is_main_process
from mmengine.hooks import Hook
from torch import Tensor

from mmfsod.engine.loops import is_averaged
from mmfsod.errors import UserError
from mmfsod.files import wrap_write_errors, write_text
from mmfsod.storage.filenames import LOG_FILE, VALIDATION_PREFIX

logger = logging.getLogger(__name__)


class ProgressHook(Hook):
    """Logs every `log_every` steps, and before each checkpoint and validation, which need finite weights.

    Losses stay on the device between log rows, so that no step synchronizes with it.
    """

    priority = "LOWEST"  # After any hook that changes the weights or stops the run.

    def __init__(self, log_every: int) -> None:
        self.log_every = log_every
        self.pending_outputs: list[dict[str, Tensor]] = []
        self.is_log_current = False

    def before_train(self, runner: Any) -> None:
        self.start_time, self.first_step = time.monotonic(), runner.iter
        if runner.history and is_main_process():
            self.write_log(Path(runner.work_dir, LOG_FILE), runner.history)

    def after_train(self, runner: Any) -> None:
        if is_main_process():
            runner.visualizer.close()  # TensorBoard would lose the values of its last minutes.

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self.lr = max(runner.optim_wrapper.get_lr()["lr"])

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.pending_outputs.append(outputs)
        step = batch_idx + 1
        is_saved = runner.is_checkpoint_step(step) or runner.is_last_step(step)
        if is_saved or step % self.log_every == 0:
            self.log_progress(runner, step)
        if is_saved:
            weights = [parameter for parameter in runner.model.parameters() if parameter.requires_grad]
            _validate_finite(float(torch.nn.utils.get_total_norm(weights)), step)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        values = {VALIDATION_PREFIX + name: value for name, value in metrics.items()}
        runner.history[-1].update(values)
        if is_main_process():
            runner.visualizer.add_scalars(values, step=runner.iter)
            self.is_log_current = False
            self.write_log(Path(runner.work_dir, LOG_FILE), runner.history)
            scores = "  ".join(f"{name} {value:.1f}" for name, value in metrics.items())
            logger.info("step %d/%d  validation  %s", runner.iter, runner.max_iters, scores)

    def log_progress(self, runner: Any, step: int) -> None:
        names = sorted(self.pending_outputs[0])
        steps = [torch.stack([values[name] for name in names]) for values in self.pending_outputs]
        means = torch.stack(steps).mean(0)
        self.pending_outputs.clear()
        all_reduce(means)
        row = {"lr": self.lr}
        for name, total in zip(names, means.tolist(), strict=True):
            row[name] = total / get_world_size() if is_averaged(name) else total
        _validate_finite(row["loss"], step)
        runner.history.append({"step": step, **row})
        if not is_main_process():
            return
        runner.visualizer.add_scalars(row, step=step)
        self.write_log(Path(runner.work_dir, LOG_FILE), runner.history)
        step_time = (time.monotonic() - self.start_time) / (step - self.first_step)
        anchors = [f"{row[name]:.0f} {name.removeprefix('anchors_')}" for name in names if "anchors_" in name]
        logger.info(
            f"step {step}/{runner.max_iters}  loss {row['loss']:.3f}  lr {self.lr:.1e}  "
            f"{step_time:.2f} s/step  {timedelta(seconds=round(step_time * (runner.max_iters - step)))} left"
            + (f"  anchors: {', '.join(anchors)}" if anchors else "")
        )

    def write_log(self, path: Path, history: list[dict[str, float]]) -> None:
        """Append the last row. After a start or a failed write, replace the file with all of `history`."""
        try:
            if self.is_log_current and path.exists():
                with wrap_write_errors(path), path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(history[-1]) + "\n")
            else:
                write_text(path, "".join(json.dumps(row) + "\n" for row in history))
            self.is_log_current = True
        except OSError as error:
            self.is_log_current = False
            logger.warning("%s Training continues.", error)


def _validate_finite(value: float, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"The loss turned NaN or infinite by step {step}; the last good checkpoint, if any, is kept. "
            "Start a new run with a lower optim_wrapper.optimizer.lr, a longer schedule.warmup or "
            "precision=float32."
        )
