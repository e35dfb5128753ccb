"""Scoring models on a benchmark's test set."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.dist import broadcast_object_list, is_main_process
from torch import nn

from mmfsod.config.loader import get_table_selection, get_test_settings, load_config, read_user_test_settings
from mmfsod.config.schema import RunConfig
from mmfsod.config.tables import resolve_tables
from mmfsod.data.benchmarks import Benchmark, load_benchmark
from mmfsod.data.benchmarks.coco import CocoBenchmark
from mmfsod.data.benchmarks.custom import CustomBenchmark
from mmfsod.data.formats.layout import iter_files
from mmfsod.data.records import Detections
from mmfsod.data.training_set import attach_value_ranges
from mmfsod.data.validation import validate_images
from mmfsod.errors import UserError
from mmfsod.evaluation import evaluate
from mmfsod.evaluation.coco_ids import assign_coco_ids
from mmfsod.files import read_json
from mmfsod.inference.predictor import detect_records, open_model
from mmfsod.inference.visualization import save_drawings
from mmfsod.models.backbones.weights import compute_tensor_checksum
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.ownership import is_generated_file, is_modified, validate_replaceable
from mmfsod.staging import lock_directory, stage_outputs
from mmfsod.storage.filenames import METRICS_FILE, PREDICTIONS_FILE
from mmfsod.storage.mmdet_results import validate_pickle_path, write_results_pickle
from mmfsod.storage.model_file import ModelInfo, find_model_file, read_model_info
from mmfsod.storage.results import write_scores

logger = logging.getLogger(__name__)


class Scores(NamedTuple):
    """A model's description, the content of its metrics.json, and its detections by test image."""

    info: ModelInfo
    metrics: dict[str, Any]
    detections: list[Detections]


def run_test(
    config: str | Path,
    model_path: Path,
    output_directory: Path,
    overrides: Mapping[str, Any],
    drawing_directory: Path | None = None,
    pickle_path: Path | None = None,
) -> dict[str, Any]:
    """Score one model, and write metrics.json and predictions.json.

    Args:
        config: The recipe's name or config file that gives the data. A user's file may also set `test_size`
            and `model.test_cfg`.
        model_path: The model file, which defines the network.
        output_directory: Where the results are written.
        overrides: Values by dotted key. Those under `model` and `test_size` apply to the model file.
        drawing_directory: Where the detections are drawn, if anywhere.
        pickle_path: Where the detections are also written in MMDetection's format, if anywhere.

    Returns:
        The content of metrics.json.
    """
    model_overrides = {
        key: value for key, value in overrides.items() if key.startswith(("model.", "test_size"))
    }
    run_overrides = {key: value for key, value in overrides.items() if key not in model_overrides}
    if pickle_path:
        validate_pickle_path(pickle_path)
    info = read_model_info(model_path)
    # The model's split and shots select the entries of tables, unless `overrides` do.
    selection = {"shots.k": info.provenance.get("shots")}
    if "split" in (load_config(config, run_overrides).data or {}):
        selection["data.split"] = info.provenance.get("split")
    cfg = load_config(config, {key: value for key, value in selection.items() if value} | run_overrides)
    stored = get_test_settings({"model": info.model, "test_size": info.test_size})
    requested = {
        key: value for key, value in read_user_test_settings(config, cfg).items() if value != stored.get(key)
    }
    model_overrides = resolve_tables(requested | model_overrides, get_table_selection(cfg))
    overridden_prefixes = tuple(f"{key}." for key in model_overrides)
    if unused_keys := [
        key
        for key, value in get_test_settings(cfg.to_dict()).items()
        if value != stored.get(key) and not f"{key}.".startswith(overridden_prefixes)
    ]:
        logger.info(
            "Using the model's values, not the recipe's, for %s. --cfg-options overrides them.",
            ", ".join(unused_keys),
        )
    benchmark = load_benchmark(cfg.data)
    ((info, metrics, detections),) = score_models(
        [model_path], cfg, benchmark, [output_directory], model_overrides
    )
    if pickle_path and is_main_process():
        write_results_pickle(pickle_path, benchmark.test_set().records, detections, info.classes)
    if drawing_directory and is_main_process():
        save_drawings(
            drawing_directory, benchmark.test_set().records, detections, info.classes, info.score_thr
        )
    return metrics


def score_models(
    paths: Sequence[Path],
    cfg: RunConfig,
    benchmark: Benchmark,
    output_directories: Sequence[Path],
    overrides: Mapping[str, Any] | None = None,
) -> list[Scores]:
    """Score models of one test size in one pass over the test images.

    Args:
        paths: The model files.
        cfg: Gives the precision, the feature cache and the number of loader processes.
        benchmark: Gives the test set and the metric.
        output_directories: For each model, where metrics.json and predictions.json are written.
        overrides: Changes to the models, which are recorded in the protocol.

    Returns:
        Each model's scores, on every rank.
    """
    with ExitStack() as locks:
        for directory in output_directories:
            if is_main_process():
                locks.enter_context(lock_directory(directory))
            validate_replaceable(directory, [METRICS_FILE, PREDICTIONS_FILE])
        models, infos = _share_equal_modules(
            open_model(path, cfg.precision, cfg.feature_cache, overrides) for path in paths
        )
        for info in infos:
            _validate_model(info, benchmark)
        test_set = benchmark.test_set()
        validate_images(test_set)
        classes = [name for info in infos for name in info.classes]
        coco_ids = assign_coco_ids(test_set, classes, _list_test_label_files(cfg, benchmark))
        records = attach_value_ranges(test_set.records, infos[0].value_ranges)
        model_detections, scores = detect_records(models, records, infos[0].test_size, cfg.batch.workers), []
        for info, detections, directory in zip(infos, model_detections, output_directories, strict=True):
            result: list[Any] = [None]
            if is_main_process():
                metrics = evaluate(
                    test_set, detections, info.classes, benchmark.metric, benchmark.novel_classes
                )
                metrics["protocol"] = _get_protocol(info, benchmark) | (
                    {"overrides": overrides} if overrides else {}
                )
                with stage_outputs(directory) as staging_directory:
                    write_scores(staging_directory, test_set.records, detections, metrics, coco_ids)
                result = [metrics]
            broadcast_object_list(result)
            scores.append(Scores(info, result[0], detections))
    return scores


def _list_test_label_files(cfg: RunConfig, benchmark: Benchmark) -> list[Path]:
    """Return the files among which the test set's COCO file is, if it has one."""
    if cfg.data and isinstance(benchmark, CustomBenchmark):
        path = benchmark.root / Path(cfg.data["test"]).expanduser()
        return list(iter_files(path)) if path.is_dir() else [path]
    test_file = benchmark.find_test_file() if isinstance(benchmark, CocoBenchmark) else None
    return [test_file] if test_file else []


def read_existing_metrics(model: Path, benchmark: Benchmark) -> dict[str, Any] | None:
    """Return the metrics beside `model`, unless they are from another model, test set or settings."""
    path = find_model_file(model)
    files = [path.with_name(name) for name in (METRICS_FILE, PREDICTIONS_FILE)]
    for file in files:
        if not is_generated_file(file) or is_modified(file) or file.stat().st_mtime < path.stat().st_mtime:
            return None
    metrics = read_json(files[0])
    return metrics if metrics.get("protocol") == _get_protocol(read_model_info(path), benchmark) else None


def _share_equal_modules(
    loaded_models: Iterable[tuple[FewShotRCNN, ModelInfo]],
) -> tuple[list[FewShotRCNN], list[ModelInfo]]:
    """Make models with equal backbones share one instance, and then likewise for their necks."""
    modules: dict[str, nn.Module] = {}
    models, infos = [], []
    for model, info in loaded_models:
        identity = json.dumps([model.mean.tolist(), model.std.tolist()])
        for name in ("backbone", "neck"):
            module = model.get_submodule(name)
            identity += json.dumps(info.model[name]) + compute_tensor_checksum(module.state_dict())
            setattr(model, name, modules.setdefault(identity, module))
        models.append(model)
        infos.append(info)
    return models, infos


def _get_protocol(info: ModelInfo, benchmark: Benchmark) -> dict[str, Any]:
    """The training data is taken from the model's provenance, not from the test's options."""
    provenance = info.provenance
    trained = {
        key: value
        for key, value in provenance.get("protocol", {}).items()
        if key in ("train", "years", "validation")
    }
    run_fields: dict[str, Any] = {
        key: provenance[key]
        for key in ("recipe", "split", "shots", "shot_seed", "pretraining")
        if key in provenance
    }
    if "scheduled_steps" in provenance:  # A kept or early-stopped model.
        run_fields["step"] = provenance["steps"]
    return {**benchmark.protocol, "train": "not recorded", **trained, **run_fields}


def _validate_model(info: ModelInfo, benchmark: Benchmark) -> None:
    if set(info.classes).isdisjoint(benchmark.classes):
        raise UserError(
            f"The model's classes ({_format_names(info.classes)}) are not among those of this benchmark."
        )
    novel = info.provenance.get("novel", ())
    if set(novel) != set(benchmark.novel_classes) and not set(info.classes).isdisjoint(
        benchmark.novel_classes
    ):
        raise UserError(
            f"This split's novel classes are {_format_names(benchmark.novel_classes)}, but the model's are "
            f"{_format_names(novel) or 'none'}. Test it on its training split, or use `mmfsod eval`."
        )
    trained_with = info.provenance.get("protocol", {}).get("test")
    if getattr(benchmark, "holdout", False) and trained_with != benchmark.protocol["test"]:
        raise UserError(
            "The model was trained or validated on the held-out slice. Train it with data.holdout=True."
        )


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
