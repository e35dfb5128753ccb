"""Keeping the best and the last models of a run."""

import dataclasses
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmfsod.config.schema import RunConfig
from mmfsod.data.benchmarks import Benchmark
from mmfsod.engine.optim.schedulers import get_validation_metrics
from mmfsod.errors import UserError
from mmfsod.evaluation.metrics import MEASURES
from mmfsod.storage.filenames import VALIDATION_PREFIX
from mmfsod.storage.kept_models import save_kept_models
from mmfsod.storage.model_file import ModelInfo

DEFAULT_KEEP_LAST = 3
logger = logging.getLogger(__name__)


def select_validation_metric(cfg: RunConfig, benchmark: Benchmark, validated_classes: set[str]) -> str:
    """Return `cfg.val_metric`. The default is the benchmark's main AP, over novel classes if there are any.

    Args:
        cfg: The run's config.
        benchmark: Gives the metric and the novel classes.
        validated_classes: The model's classes that have a box in the validation set.
    """
    groups = {"n": benchmark.novel_classes, "b": benchmark.base_classes} if cfg.stage == "finetune" else {}
    prefixes = [prefix for prefix, names in groups.items() if validated_classes.intersection(names)]
    prefixes = [*prefixes, ""] if "n" in prefixes else [""]
    names = [prefix + measure for prefix in prefixes for measure in MEASURES[benchmark.metric]]
    requested = {"val_metric": cfg.val_metric or names[0]}
    for component in (*cfg.custom_hooks, *(cfg.param_scheduler or ())):
        if re.search("EarlyStoppingHook|ReduceOnPlateau", str(component.get("type"))):
            requested[f"The monitor of {component['type']}"] = component.get("monitor", "loss")
    for key, name in requested.items():
        if name not in names:
            raise UserError(f"{key} is {name!r}; this run's validation gives {', '.join(names)}.")
    return cfg.val_metric or names[0]


def describe_step(info: ModelInfo, runner: Any, metric: str | None) -> ModelInfo:
    """Return `info` with the runner's step and that step's validation scores in its provenance."""
    provenance = info.provenance | {"steps": runner.iter}
    if runner.iter != runner.max_iters:
        provenance["scheduled_steps"] = runner.max_iters
    if metric:
        provenance["validation"] = get_validation_metrics(runner.history[-1])
    return dataclasses.replace(info, provenance=provenance)


def build_model_keeper(cfg: RunConfig, info: ModelInfo, metric: str | None) -> Callable[[Any], None] | None:
    """Return a `FewShotRunner`'s `keep_models`, or None if the run keeps only its final model.

    Args:
        cfg: The run's config.
        info: The description of the run's models.
        metric: The validation score that selects the best model, or None without validation.
    """
    keep_last = (DEFAULT_KEEP_LAST if metric else 0) if cfg.keep_last is None else cfg.keep_last

    def keep_models(runner: Any) -> None:
        key = f"{VALIDATION_PREFIX}{metric}"
        if metric and key not in runner.history[-1]:
            return
        scored_rows = [row for row in runner.history if key in row]
        # The earliest step wins a tie.
        is_best = bool(metric) and max(scored_rows, key=lambda row: row[key]) is runner.history[-1]
        if is_best or keep_last:
            step_info = describe_step(info, runner, metric)
            try:
                save_kept_models(
                    Path(runner.work_dir), runner.get_model_weights(), step_info, is_best, keep_last
                )
            except (UserError, OSError) as error:
                cause = error.__cause__ or error
                logger.warning(
                    "The model of step %d was not written (%s). Training continues.", runner.iter, cause
                )

    return keep_models if metric or keep_last else None
