"""A benchmark: one experiment for each recipe, split, K and shot seed, with incrementally saved results."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import batched, count, product
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.dist import barrier, is_main_process

from mmfsod.config.loader import load_config
from mmfsod.config.schema import RunConfig
from mmfsod.config.values import diff_configs, has_key
from mmfsod.data.benchmarks import Benchmark, load_benchmark
from mmfsod.engine.train import select_benchmark_labels, train
from mmfsod.errors import UserError
from mmfsod.evaluation.tables import TABLE_FILES, write_tables
from mmfsod.files import read_json, write_json
from mmfsod.ownership import validate_replaceable
from mmfsod.staging import lock_directory, stage_outputs
from mmfsod.storage.filenames import PREDICTIONS_FILE, RESULTS_FILE
from mmfsod.storage.results import warn_if_modified
from mmfsod.storage.run_directory import get_run_directory
from mmfsod.workflows.test import read_existing_metrics, score_models

METRIC_NAMES = ("nAP50", "bAP50", "nAP", "nAP75", "bAP")
DEFAULT_SHOTS = {"voc": (1, 2, 3, 5, 10), "coco": (10, 30)}
# The heads and detections of this many experiments are in memory at once.
MAX_GROUP_SIZE = 15
# Overrides with these prefixes also reach a base stage whose config lacks the key.
SHARED_PREFIXES = ("optim_wrapper.clip_grad", "auto_scale_lr", "custom_imports")
logger = logging.getLogger(__name__)


class Experiment(NamedTuple):
    """One fine-tuning run, and its base stage unless `cfg.base_model` is given."""

    cfg: RunConfig
    base_cfg: RunConfig | None


def plan_experiments(
    recipes: Sequence[str],
    splits: Sequence[int] | None,
    shots: Sequence[int] | None,
    seeds: Sequence[int] | None,
    overrides: Mapping[str, Any],
    output_directory: Path,
) -> list[Experiment]:
    """Load and validate the configs of all experiments.

    Args:
        recipes: The names or files of fine-tuning configs.
        splits: The base/novel splits, or None for all of the benchmark's.
        shots: The values of K, or None for the benchmark's standard ones.
        seeds: The shot seeds, or None for the shot lists.
        overrides: Values by dotted key. The prefix `base.` or `finetune.` restricts one to that stage.
        output_directory: The parent of all run directories.

    Returns:
        One experiment for each combination.
    """
    if len({Path(recipe).stem for recipe in recipes}) < len(set(recipes)):
        raise UserError("Two of the recipes have the same file name, which names their results. Rename one.")
    if "load_from" in overrides:
        raise UserError("load_from applies to one stage. Give base.load_from, or --base for fine-tuning.")
    benchmark_name = (load_config(recipes[0], _select_imports(overrides)).data or {}).get("benchmark", "")
    axes: dict[str, Sequence[int] | None] = {
        "shots.seed": seeds,
        "data.split": splits or ((1, 2, 3) if benchmark_name == "voc" else None),
        "shots.k": shots or DEFAULT_SHOTS.get(benchmark_name),
    }
    grid = {key: dict.fromkeys(values) for key, values in axes.items() if values}
    return [
        _plan_experiment(recipe, {**overrides, **dict(zip(grid, values, strict=True))}, output_directory)
        for values in product(*grid.values())
        for recipe in dict.fromkeys(recipes)
    ]


def _plan_experiment(recipe: str, overrides: Mapping[str, Any], output_directory: Path) -> Experiment:
    cfg = load_config(recipe, _select_stage_overrides("finetune", overrides))
    if cfg.stage != "finetune":
        raise UserError(f"{recipe} is a base stage. Give the fine-tuning recipe; its base is trained for it.")
    split = f"split{cfg.split}" if cfg.split else ""
    seed = "lists" if cfg.shots.seed is None else f"seed{cfg.shots.seed}"
    cfg = cfg.replace({"work_dir": output_directory / cfg.recipe / split / f"{cfg.shots.k}shot_{seed}"})
    if cfg.base_model or cfg.load_from or not cfg.base_recipe:
        return Experiment(cfg, None)
    base_values = load_config(cfg.base_recipe, _select_imports(overrides)).to_dict()
    base_overrides = {
        key: value
        for key, value in overrides.items()
        if key.startswith(("base.", *SHARED_PREFIXES))
        or (has_key(base_values, key) and not key.startswith(("shots.", "inherit.", "val_metric")))
    }
    base_cfg = load_config(cfg.base_recipe, _select_stage_overrides("base", base_overrides))
    base_directory = output_directory / base_cfg.recipe / split
    if cfg.val_interval and not base_cfg.val_interval:  # The base stage must hold out the same images.
        base_cfg = base_cfg.replace({"val_interval": base_cfg.schedule.steps})
    return Experiment(cfg, base_cfg.replace({"data": cfg.data, "work_dir": base_directory}))


def _select_imports(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if key.startswith("custom_imports")}


def _select_stage_overrides(stage: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A key with the stage's prefix takes precedence over the same key without one."""
    prefix = f"{stage}."
    common = {key: value for key, value in overrides.items() if not key.startswith(("base.", "finetune."))}
    return common | {
        key.removeprefix(prefix): value for key, value in overrides.items() if key.startswith(prefix)
    }


def run_experiments(experiments: Sequence[Experiment], output_directory: Path) -> dict[str, Any]:
    """Train and score the unfinished experiments, and return the content of results.json."""
    protocol = _get_protocol(experiments[0].cfg)
    with lock_directory(output_directory, wait=True) if output_directory.is_dir() else nullcontext():
        stored_protocol = _read_results(output_directory, protocol)["protocol"]
        validate_replaceable(output_directory, TABLE_FILES)
        warn_if_modified(output_directory / RESULTS_FILE)
    stored_protocol.pop("pretraining", None)
    for cfg, _ in experiments:
        if changes := diff_configs(stored_protocol, _get_protocol(cfg)):
            raise UserError(f"One table has one protocol, but here {changes[0]}. Use another --out for each.")
    for cfg, _ in experiments:  # A class with fewer than K boxes fails here, before base training.
        select_benchmark_labels(cfg, _get_benchmark(cfg))

    numbers = count(1)
    for group in _group_experiments(experiments):
        paths = []
        for experiment in group:
            directory = get_run_directory(experiment.cfg).relative_to(output_directory)
            logger.info("Experiment %d of %d: %s", next(numbers), len(experiments), directory)
            paths.append(_train_experiment(experiment))
        group_metrics = _get_metrics(paths, group[0].cfg)
        # Read again under the lock, since another command may be adding other experiments.
        with lock_directory(output_directory, wait=True):
            results = _read_results(output_directory, protocol)
            for experiment, metrics in zip(group, group_metrics, strict=True):
                _add_result(results, experiment.cfg, metrics, output_directory)
            if is_main_process():
                with stage_outputs(output_directory) as staging_directory:
                    write_json(staging_directory / RESULTS_FILE, results)
                    write_tables(results, staging_directory)
    return results


def _add_result(
    results: dict[str, Any], cfg: RunConfig, metrics: dict[str, Any], output_directory: Path
) -> None:
    """Add or replace the entry of the experiment `cfg` in `results`."""
    directory = get_run_directory(cfg).relative_to(output_directory)
    scores = {name: metrics[name] for name in METRIC_NAMES if name in metrics}
    logger.info("%s: %s", directory, "  ".join(f"{k} {v:.1f}" for k, v in scores.items() if v is not None))
    predictions = (directory / PREDICTIONS_FILE).as_posix()
    identity = dict(recipe=cfg.recipe, split=cfg.split, shots=cfg.shots.k, seed=cfg.shots.seed)
    entries = {entry["predictions"]: entry for entry in results["cells"]}
    entries[predictions] = {**identity, **scores, "predictions": predictions}
    results["cells"] = list(entries.values())
    results["protocol"]["pretraining"][cfg.recipe] = metrics["protocol"]["pretraining"]


def _group_experiments(experiments: Sequence[Experiment]) -> Iterator[Sequence[Experiment]]:
    """Experiments that share a frozen backbone are tested together, in one pass over the images."""
    groups = defaultdict(list)
    for experiment in experiments:
        cfg, base_cfg = experiment
        base = base_cfg.work_dir if base_cfg else cfg.base_model or cfg.load_from
        test_settings = repr([base, cfg.data, cfg.test_size, cfg.precision, cfg.feature_cache])
        groups[test_settings if "backbone" in cfg.model.get("frozen", ()) else cfg.work_dir].append(
            experiment
        )
    for group in groups.values():
        yield from batched(group, MAX_GROUP_SIZE, strict=False)


def _train_experiment(experiment: Experiment) -> Path:
    cfg, benchmark = experiment.cfg, _get_benchmark(experiment.cfg)
    if experiment.base_cfg:
        cfg = cfg.replace({"base_model": train(experiment.base_cfg, benchmark, resume=True)})
    return train(cfg, benchmark, resume=True)


def _get_metrics(paths: Sequence[Path], cfg: RunConfig) -> list[dict[str, Any]]:
    benchmark = _get_benchmark(cfg)
    metrics: dict[Path, Any] = {path: read_existing_metrics(path, benchmark) for path in paths}
    barrier()  # All ranks must finish reading before rank 0 writes.
    if missing := [path for path in paths if metrics[path] is None]:
        results = score_models(missing, cfg, benchmark, [path.parent for path in missing])
        metrics.update({path: result.metrics for path, result in zip(missing, results, strict=True)})
    return list(metrics.values())


def _get_benchmark(cfg: RunConfig) -> Benchmark:
    benchmark = _load_cached_benchmark(json.dumps(cfg.data, sort_keys=True))
    return benchmark.hold_out_validation() if cfg.val_interval else benchmark


@lru_cache(maxsize=3)
def _load_cached_benchmark(data_json: str) -> Benchmark:
    """A split's labels are read once for all of its experiments."""
    return load_benchmark(json.loads(data_json))


def _get_protocol(cfg: RunConfig) -> dict[str, Any]:
    source = "official lists" if cfg.shots.seed is None else "drawn by seed"
    source = f"lists in {Path(cfg.shots.lists).name}" if cfg.shots.lists else source
    return json.loads(json.dumps({**_get_benchmark(cfg).protocol, "shots": source}))


def _read_results(output_directory: Path, protocol: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of results.json or, if there is none, empty results with `protocol`."""
    path = output_directory / RESULTS_FILE
    results = read_json(path) if path.exists() else {"protocol": {**protocol, "pretraining": {}}, "cells": []}
    if not isinstance(results, dict) or not {"protocol", "cells"} <= results.keys():
        raise UserError(f"{path} is not the result of a benchmark. Choose another --out.")
    return results
