"""The training entry point of `train`, `benchmark`, `fit` and `demo`."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import barrier, is_main_process

from mmfsod.config.components import is_component_of
from mmfsod.config.plugins import compute_plugin_checksums
from mmfsod.config.schema import ImageSize, RunConfig
from mmfsod.data.benchmarks import Benchmark
from mmfsod.data.records import LabelSet
from mmfsod.data.shots import split_into_single_boxes
from mmfsod.data.training_set import TrainingSet, attach_value_ranges
from mmfsod.data.transforms import ResizeTo
from mmfsod.data.validation import validate_images
from mmfsod.engine.hooks.activity import warn_about_inactive_modules
from mmfsod.engine.hooks.calibration import fill_object_bank, fit_prototypes, measure_offsets
from mmfsod.engine.initialization import check_base_model, initialize_model, needs_offset_statistics
from mmfsod.engine.load_from import load_matching_weights, validate_no_novel_classes
from mmfsod.engine.model_selection import build_model_keeper, describe_step, select_validation_metric
from mmfsod.engine.resuming import prepare_run
from mmfsod.engine.runner import FewShotRunner
from mmfsod.engine.validation import ValidationLoop
from mmfsod.errors import UserError
from mmfsod.files import compute_file_checksum
from mmfsod.inference.predictor import move_model_to_device, open_model
from mmfsod.models import FewShotRCNN
from mmfsod.models.backbones.weights import read_weights
from mmfsod.staging import record_checksum
from mmfsod.storage import provenance
from mmfsod.storage.checkpoint import load_checkpoint
from mmfsod.storage.filenames import BEST_DIRECTORY, CHECKPOINT_FILE, LOG_FILE, MODEL_FILE, VALIDATION_PREFIX
from mmfsod.storage.kept_models import list_kept_models
from mmfsod.storage.model_file import ModelInfo, find_model_file, read_model_info, save_model
from mmfsod.storage.run_directory import get_run_directory, lock_run_directory

logger = logging.getLogger(__name__)


def train(
    cfg: RunConfig,
    source: Benchmark | LabelSet,
    resume: bool | Path = False,
    make_views: Callable[[LabelSet], LabelSet] | None = None,
    device: torch.device | None = None,
    extend: bool = False,
) -> Path:
    """Run one training stage.

    Args:
        cfg: The stage's config.
        source: A benchmark, from which the stage selects its labels, or the labels themselves.
        resume: Whether to continue the run in the run directory, if there is one, or the run directory or
            checkpoint file to continue.
        make_views: Returns the images to train on for the labels, such as their tiles.
        device: The device, or None for this process's default.
        extend: Whether `resume` continues a finished run if `cfg` has more steps.

    Returns:
        The model file.
    """
    _validate_stage_settings(cfg, source, has_views=make_views is not None)
    directory = get_run_directory(cfg)
    derived: dict[str, Any] = {"work_dir": directory, "plugin_checksums": compute_plugin_checksums(cfg)}
    if cfg.data and cfg.data.get("root"):
        derived["data.root"] = Path(cfg.data["root"]).expanduser().absolute()
    if isinstance(source, Benchmark) and cfg.val_interval:
        source = source.hold_out_validation()
    labels = source if isinstance(source, LabelSet) else select_benchmark_labels(cfg, source)
    validate_images(labels)
    initial = None
    if cfg.stage == "finetune" or cfg.load_from:
        initial_path = find_model_file(cfg.load_from) if cfg.load_from else _find_base_model(cfg)
        initial = _read_initial_model(initial_path, cfg, source)
        derived |= {"load_from": None, "base_checksum": compute_file_checksum(initial_path)}
        derived["base_model" if cfg.stage == "finetune" else "load_from"] = initial_path.absolute()
    cfg = cfg.replace(derived)
    with lock_run_directory(directory):
        prepare_run(cfg, labels, resume, extend)
        if (directory / MODEL_FILE).exists():
            checksums = read_model_info(directory / MODEL_FILE).provenance.get(provenance.IMAGE_CHECKSUMS_KEY)
            if checksums and checksums != provenance.list_image_checksums(labels.records):
                raise UserError(
                    f"{directory} was started with other images. Restore them, or use a new directory."
                )
            logger.info("%s is already finished.", directory)
        else:
            _run_stage(cfg, source, labels, initial, make_views, device)
    return directory / MODEL_FILE


def _validate_stage_settings(cfg: RunConfig, source: Benchmark | LabelSet, has_views: bool) -> None:
    if cfg.stage == "base" and cfg.base_model:
        raise UserError(
            f"base_model is {cfg.base_model!r}, but a base stage starts from pretrained weights. "
            "Remove base_model, or set stage='finetune' or load_from."
        )
    if cfg.base_model and cfg.load_from:
        raise UserError("Fine-tuning starts from one model. Give --base or load_from, not both.")
    if cfg.tile_size and not has_views:
        raise UserError("tile_size is read by `mmfsod fit` only. Remove it.")
    if cfg.val_interval and isinstance(source, LabelSet):
        raise UserError(
            "val_interval needs a benchmark. Use `mmfsod train` with data.benchmark='custom', "
            "or set keep_last and score those models with `mmfsod eval --part val`."
        )
    if cfg.val_metric and not cfg.val_interval:
        raise UserError("val_metric has no effect without val_interval. Set both.")


def _run_stage(
    cfg: RunConfig,
    source: Benchmark | LabelSet,
    labels: LabelSet,
    initial: ModelInfo | None,
    make_views: Callable[[LabelSet], LabelSet] | None,
    device: torch.device | None,
) -> None:
    directory, base = get_run_directory(cfg), initial if cfg.stage == "finetune" else None
    counts = len(labels.records), sum(len(record.boxes) for record in labels.records)
    logger.info("Training %s into %s (images: %d, boxes: %d)", cfg.recipe, directory, *counts)
    model, info = initialize_model(cfg, labels.classes, base)
    if cfg.load_from:
        load_matching_weights(model, info, Path(cfg.load_from))
    # Inherited classes were learned under the initial model's scaling.
    inherited_ranges = initial.value_ranges if initial and cfg.inherit.classes else None
    labels = LabelSet(labels.classes, attach_value_ranges(labels.records, inherited_ranges))
    info.value_ranges = labels.records[0].value_ranges or {}
    info.provenance = provenance.build_provenance(cfg, source, labels, base)
    if initial and not base:
        info.provenance.update(base=initial.provenance, pretraining=initial.provenance.get("pretraining"))
    views = make_views(labels) if make_views else labels
    examples = split_into_single_boxes(views) if base and cfg.shots.one_box_per_image else views
    dataset = TrainingSet(examples, cfg.train_pipeline, cfg.use_difficult)
    build_val_loop, metric = None, None
    if isinstance(source, Benchmark) and cfg.val_interval:
        build_val_loop, metric = _plan_validation(cfg, source, labels, info)

    checkpoint_path = directory / CHECKPOINT_FILE
    move_model_to_device(model, cfg.precision, cfg.feature_cache, cfg.roi_cache)
    if device:
        model.move_to_device(device, cfg.precision)
    is_resumed = checkpoint_path.exists()
    if model.scorer and not is_resumed:
        fit_prototypes(model, views, _get_prototype_image_size(cfg), cfg.batch.workers)
    keep_models = build_model_keeper(cfg, info, metric)
    runner = FewShotRunner(
        cfg,
        model,
        dataset,
        load_checkpoint(checkpoint_path) if is_resumed else None,
        build_val_loop,
        keep_models,
    )
    runner.train()
    if isinstance(source, Benchmark):  # A user of `fit` neither selects modules nor ablates them.
        warn_about_inactive_modules(model.rpn_head, runner.history)

    runner.load_weights(runner.get_model_weights())
    info = describe_step(info, runner, metric)
    if not base:
        if keep_models:
            _calibrate_kept_models(runner, cfg, views)
        _calibrate_base_model(model, info, cfg, views)
    if is_main_process():
        save_model(directory / MODEL_FILE, model.state_dict(), info)
        if not keep_models:
            checkpoint_path.unlink(missing_ok=True)
        with suppress(OSError):  # A failure to write the log has been reported, and does not fail the run.
            record_checksum(directory / LOG_FILE)
    barrier()
    if metric:
        best = max(runner.history, key=lambda row: row.get(VALIDATION_PREFIX + metric, -1))
        score, best_directory = best[VALIDATION_PREFIX + metric], directory / BEST_DIRECTORY
        logger.info("Best validation %s: %.1f at step %d, in %s", metric, score, best["step"], best_directory)


def _plan_validation(
    cfg: RunConfig, benchmark: Benchmark, labels: LabelSet, info: ModelInfo
) -> tuple[Callable[[Any], ValidationLoop], str]:
    """Return a runner's `build_val_loop`, and the name of the score that selects the best model."""
    held_out = benchmark.validation_set(labels)
    validate_images(held_out)
    held_out = LabelSet(held_out.classes, attach_value_ranges(held_out.records, info.value_ranges))
    classes = {box.label for record in held_out.records for box in record.boxes if box.is_target}
    metric = select_validation_metric(cfg, benchmark, classes)
    description = benchmark.protocol["validation"]
    logger.info("Validating %s on %s (images: %d)", metric, description, len(held_out.records))
    novel = benchmark.novel_classes
    return partial(ValidationLoop, cfg=cfg, labels=held_out, metric=benchmark.metric, novel=novel), metric


def _calibrate_base_model(model: FewShotRCNN, info: ModelInfo, cfg: RunConfig, labels: LabelSet) -> None:
    """Measure what fine-tuning needs besides the weights: the offset statistics and the object bank."""
    info.offsets = measure_offsets(model, labels, cfg.test_size, cfg.offsets, cfg.batch.workers)
    if model.scorer and model.scorer.bank:
        fill_object_bank(model, labels, cfg.test_size, cfg.batch.workers)


def _calibrate_kept_models(runner: FewShotRunner, cfg: RunConfig, labels: LabelSet) -> None:
    """Make them usable as base models. It waits until the end, when most of them have been deleted."""
    final_weights = {name: tensor.clone() for name, tensor in runner.detector.state_dict().items()}
    barrier()
    for path in list_kept_models(get_run_directory(cfg)):
        try:
            info, weights = read_model_info(path), read_weights(path)
        except UserError as error:  # It must not cost the final model.
            logger.warning("Warning: %s", error)
            continue
        barrier()  # All ranks must finish reading before rank 0 writes.
        if info.offsets is None:
            runner.load_weights(weights)
            _calibrate_base_model(runner.detector, info, cfg, labels)
            if is_main_process():
                save_model(path, runner.detector.state_dict(), info)
    runner.load_weights(final_weights)


def _get_prototype_image_size(cfg: RunConfig) -> Mapping[str, Any]:
    """Return the training size if it is fixed, which fills the feature cache, or else `test_size`."""
    if cfg.train_pipeline and is_component_of("train_pipeline", cfg.train_pipeline[0], ResizeTo):
        size = {
            key: value for key, value in cfg.train_pipeline[0].items() if key in ImageSize.__annotations__
        }
        if all(isinstance(value, int) for value in size.values()):
            return size
    return cfg.test_size


def select_benchmark_labels(cfg: RunConfig, benchmark: Benchmark) -> LabelSet:
    """Return the labels that `cfg`'s stage trains on: the base classes' boxes, or the shots."""
    benchmark = benchmark.hold_out_validation() if cfg.val_interval else benchmark
    if cfg.stage == "base":
        return benchmark.base_training_set(cfg.drop_images_with_novel)
    if cfg.shots.k is None:
        raise UserError("shots.k is None. Give the number of boxes per class with --shots.")
    return LabelSet(benchmark.classes, benchmark.shots(cfg.shots.k, cfg.shots.seed, cfg.shots.lists).records)


def _find_base_model(cfg: RunConfig) -> Path:
    if cfg.base_model:
        return find_model_file(cfg.base_model)
    if not cfg.base_recipe:
        raise UserError("Fine-tuning starts from a base model. Give --base MODEL, or set base_recipe.")
    base_stage = cfg.replace({"stage": "base", "recipe": Path(cfg.base_recipe).stem, "work_dir": None})
    path = get_run_directory(base_stage) / MODEL_FILE
    if not path.exists():
        raise UserError(
            f"Fine-tuning starts from a base model, and there is none at {path}. Run "
            f"`mmfsod train {cfg.base_recipe}` with the same data options, or give --base MODEL."
        )
    return path


def _read_initial_model(path: Path, cfg: RunConfig, source: Benchmark | LabelSet) -> ModelInfo:
    """Return the description of the base model or of `load_from`, after checking it for leaks."""
    initial = read_model_info(path)
    if isinstance(source, LabelSet):
        return initial
    protocol = initial.provenance.get("protocol") or {}
    # A base model without a protocol was converted, and has seen the benchmark's whole training set.
    if cfg.val_interval and (
        protocol.get("benchmark") == source.name if protocol else cfg.stage == "finetune"
    ):
        # Validation images that are no part of the training set need no holding out.
        is_held_out = protocol.get("validation") == source.protocol["validation"]
        if source.validates_on_training_images and not is_held_out:
            raise UserError(
                f"{path} was trained on this run's validation images ({source.protocol['validation']}). "
                "Train it with val_interval too, or give a custom benchmark data.val."
            )
    if cfg.stage == "base":
        validate_no_novel_classes(path, initial, source)
        return initial
    check_base_model(path, initial, source.hold_out_validation() if "validation" in protocol else source)
    if initial.offsets is None and needs_offset_statistics(cfg.model):  # A converted model has none.
        model, _ = open_model(path, cfg.precision)
        labels = source.base_training_set()
        initial.offsets = measure_offsets(model, labels, initial.test_size, cfg.offsets, cfg.batch.workers)
    return initial
