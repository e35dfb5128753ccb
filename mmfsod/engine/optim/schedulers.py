"""Parameter schedulers: their configs, their epochs, and their state."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from mmfsod.config.schema import RunConfig
from mmfsod.config.values import ConfigValues
from mmfsod.storage.filenames import VALIDATION_PREFIX


def build_scheduler_configs(cfg: RunConfig, epoch_steps: int) -> list[ConfigValues]:
    """Return `cfg.param_scheduler`, or else mmengine's dicts for step or cosine decay with a linear warmup.

    Args:
        cfg: The run's config.
        epoch_steps: The optimizer steps in one pass over the training images.
    """
    schedule = cfg.schedule
    if cfg.param_scheduler is not None:
        epoch_defaults = dict(end=math.ceil(schedule.steps / epoch_steps), epoch_length=epoch_steps)
        return [
            (epoch_defaults if scheduler.get("by_epoch", True) else {})
            # It counts validations, not epochs.
            | (dict(end=schedule.steps + 1) if "Plateau" in str(scheduler.get("type")) else {})
            | scheduler
            for scheduler in cfg.to_dict()["param_scheduler"]
        ]
    if schedule.milestones == "cosine":
        schedulers = [dict(type="CosineAnnealingLR", T_max=schedule.steps, eta_min=0.0)]
    else:
        schedulers = [dict(type="MultiStepLR", milestones=list(schedule.milestones), gamma=schedule.gamma)]
    if schedule.warmup:
        schedulers.append(dict(type="LinearLR", start_factor=schedule.warmup_factor, end=schedule.warmup + 1))
    return [{**scheduler, "by_epoch": False} for scheduler in schedulers]


def needs_validation_metrics(scheduler: Any) -> bool:
    """Return whether `scheduler` steps after each validation, as `ReduceOnPlateauLR` does."""
    return getattr(scheduler, "need_val_args", False)


def step_epoch_schedulers(schedulers: Sequence[Any]) -> None:
    """Advance the schedulers that count epochs. mmengine's iteration-based loop never does."""
    for scheduler in schedulers:
        if scheduler.by_epoch and not needs_validation_metrics(scheduler):
            scheduler.step()


def get_scheduler_state(scheduler: Any) -> ConfigValues:
    """Return the state without functions, such as `OneCycleLR.anneal_func`, which the constructor sets."""
    return {key: value for key, value in scheduler.state_dict().items() if not callable(value)}


def replay_schedulers(
    schedulers: Sequence[Any], step_count: int, epoch_steps: int, history: Sequence[Mapping[str, float]]
) -> None:
    """Advance new `schedulers` as a run of `step_count` steps with the log rows `history` would have."""
    rows = {row["step"]: row for row in history}
    with warnings.catch_warnings(action="ignore"):  # They warn that the optimizer has not stepped.
        for step in range(1, step_count + 1):
            for scheduler in schedulers:
                if not scheduler.by_epoch:
                    scheduler.step()
            if step % epoch_steps == 0:
                step_epoch_schedulers(schedulers)
            if metrics := get_validation_metrics(rows.get(step, {})):
                for scheduler in filter(needs_validation_metrics, schedulers):
                    scheduler.step(metrics)


def get_validation_metrics(row: Mapping[str, float]) -> dict[str, float]:
    """Return the validation metrics in a log row, without their prefix."""
    prefix = VALIDATION_PREFIX
    return {key.removeprefix(prefix): value for key, value in row.items() if key.startswith(prefix)}
