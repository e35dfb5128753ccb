"""The `fit` workflow: selecting the training boxes, the base model and the config."""

import logging
import statistics
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mmfsod.config.components import is_component_of
from mmfsod.config.loader import load_config, resolve_config
from mmfsod.config.pretrained_settings import add_pretrained_settings
from mmfsod.config.schema import RunConfig
from mmfsod.data.class_filter import filter_labels, resolve_classes
from mmfsod.data.formats import Dataset
from mmfsod.data.records import LabelSet
from mmfsod.data.shots import sample_shots
from mmfsod.data.statistics import count_boxes
from mmfsod.data.tiles import TileOption
from mmfsod.data.training_tiles import count_training_tiles, cut_training_tiles
from mmfsod.data.transforms import ResizeTo
from mmfsod.engine.train import train
from mmfsod.errors import UserError
from mmfsod.inference.predictor import resolve_device
from mmfsod.storage.model_file import find_model_file, read_model_info
from mmfsod.workflows.fit.add_classes import build_add_classes_config
from mmfsod.workflows.fit.plan import plan_overrides, plan_steps
from mmfsod.workflows.fit.tiling import is_untiled_run, plan_tile_size

DEFAULT_RECIPE = "proto_dinov2-s_custom"
SHIPPED_HEADS = Path(__file__).resolve().parents[2] / "weights" / "proto_dinov2-s.safetensors"
# The schedule of randomly initialized heads.
FROM_SCRATCH_EPOCHS, FROM_SCRATCH_MIN_STEPS = 24, 500

logger = logging.getLogger(__name__)


def select_training_labels(
    dataset: Dataset, subset: str | None, shots: int | None, seed: int, classes: Collection[str] | None = None
) -> LabelSet:
    """Return a subset's labels, without classes that have no box.

    Args:
        dataset: The user's data.
        subset: The subset's name, or None for the training subset.
        shots: The maximum number of boxes to sample per class, or None for all.
        seed: The seed of that sampling.
        classes: The names of the classes to learn, or None for all. Other objects become background.
    """
    labels = dataset.training_part(name=subset)
    if classes is not None:
        labels = filter_labels(labels, resolve_classes(classes, labels.classes))
    counts = count_boxes(labels)
    if not counts:
        raise UserError(f"The training images of {dataset.path} hold no box. Label some objects first.")
    if empty_classes := [name for name in labels.classes if name not in counts]:
        logger.warning(
            "These classes have no box to learn from, and are left out: %s", ", ".join(empty_classes)
        )
    labels = filter_labels(labels, [name for name in labels.classes if name in counts])
    return labels if shots is None else sample_shots(labels, shots, seed, allow_fewer=True)


def fit_labels(
    labels: LabelSet,
    output_directory: Path,
    recipe: str | Path | None = None,
    base: Path | None = None,
    add_to: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    shots: int | None = None,
    shot_seed: int = 0,
    *,
    tile: TileOption = "auto",
    device: str | torch.device | None = None,
) -> Path:
    """Train a detector on `labels`.

    Args:
        labels: The training boxes.
        output_directory: The run directory.
        recipe: A recipe's name or a config file, or None for `DEFAULT_RECIPE`.
        base: The base model, or None for the recipe's.
        add_to: A model to which the classes of `labels` are added.
        overrides: Values by dotted key, which take precedence over those derived from the data.
        resume: Whether to continue the run in `output_directory`.
        shots: The K with which `labels` were sampled, for config.json, or None for all boxes.
        shot_seed: The seed of that sampling.
        tile: The side of a tile in image pixels, "off", or "auto" to tile if objects would be too small.
        device: See `resolve_device`.

    Returns:
        The model file.
    """
    overrides, device = dict(overrides or {}), resolve_device(device)
    if unused_keys := sorted(overrides.keys() & {"shots.k", "shots.seed", "shots.lists"}):
        raise UserError(f"fit does not read {unused_keys[0]}. Use --shots and --seed.")
    if unused_keys := [key for key in overrides if key.partition(".")[0] == "data"]:
        raise UserError(f"fit does not read {unused_keys[0]}. Its labels are the DATA argument.")
    if add_to and (recipe or base):
        raise UserError("--add-to keeps the old model's recipe and weights. Leave out --recipe and --base.")
    is_default_recipe = not recipe or str(recipe) == DEFAULT_RECIPE
    if recipe and not is_default_recipe:
        cfg = _load_custom_recipe(recipe, labels, base)
    else:
        cfg = load_config(DEFAULT_RECIPE, plan_overrides(labels) | {"base_model": base or SHIPPED_HEADS})
    # A user's class is defined by their boxes, not by the base model's class of the same name.
    cfg = cfg.replace({"data": None, "work_dir": output_directory, "inherit.classes": False})
    old_info = None
    if add_to:
        old_info = read_model_info(add_to := find_model_file(add_to))
        cfg, labels = build_add_classes_config(cfg, labels, add_to, old_info)
    first_transform = next(iter(cfg.train_pipeline), None)
    if "test_size.long_side" in overrides and is_component_of("train_pipeline", first_transform, ResizeTo):
        overrides = {"train_pipeline.0.long_side": overrides["test_size.long_side"], **overrides}
    required_hooks = cfg.custom_hooks if add_to else []
    cfg = resolve_config(cfg.to_dict(), overrides)
    hooks = cfg.custom_hooks + [hook for hook in required_hooks if hook not in cfg.custom_hooks]
    cfg = cfg.replace(
        {"custom_hooks": hooks, "shots.k": shots, "shots.seed": None if shots is None else shot_seed}
    )
    cfg = add_pretrained_settings(cfg)
    if resume and tile == "auto" and is_untiled_run(output_directory):
        tile = "off"
    if not (tile_size := plan_tile_size(cfg, labels, tile, old_info)):
        return train(cfg, labels, resume, device=device)

    cfg, tile_count = cfg.replace({"tile_size": tile_size}), count_training_tiles(labels, tile_size)
    if is_default_recipe and not overrides.keys() & {"schedule", "schedule.steps"}:
        cfg = cfg.replace({"schedule.steps": plan_steps(tile_count)})
    logger.info("Cutting the images into %d tiles of %d pixels.", tile_count, tile_size)
    with TemporaryDirectory(prefix="mmfsod-tiles-") as directory:
        options: dict[str, Any] = dict(max_side=cfg.test_size["long_side"], directory=Path(directory))
        return train(cfg, labels, resume, partial(cut_training_tiles, tile_size=tile_size, **options), device)


def _load_custom_recipe(recipe: str | Path, labels: LabelSet, base: Path | None) -> RunConfig:
    """With a base model, use the recipe's schedule for the median box count. Without, use its base stage."""
    median_count = round(statistics.median(count_boxes(labels).values()))
    cfg = load_config(recipe, {"shots.k": median_count}, infer_settings=False)
    if base_model := base or cfg.base_model or (None if cfg.data else SHIPPED_HEADS):
        return cfg.replace({"stage": "finetune", "base_model": base_model, "shots.one_box_per_image": False})
    cfg = load_config(cfg.base_recipe or recipe, infer_settings=False)
    steps = max(FROM_SCRATCH_MIN_STEPS, FROM_SCRATCH_EPOCHS * len(labels.records) // cfg.batch.total)
    schedule = {"schedule.steps": steps, "schedule.warmup": steps // 10, "schedule.milestones": "cosine"}
    return cfg.replace({"stage": "base", **schedule})
