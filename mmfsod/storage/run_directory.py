"""A run directory: its name, its lock, and whether a run may start or resume in it."""

import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, barrier, is_main_process

from mmfsod.config.schema import RunConfig, decode_stored_config
from mmfsod.config.values import ConfigValues, diff_configs
from mmfsod.data.formats.coco import read_coco_json, write_coco_json
from mmfsod.data.records import LabelSet
from mmfsod.errors import UserError
from mmfsod.files import PARTIAL_PREFIX, read_json, write_json
from mmfsod.ownership import is_generated_file, is_replaceable
from mmfsod.staging import acquire_lock, lock_directory, stage_outputs
from mmfsod.storage.filenames import CHECKPOINT_FILE, CONFIG_FILE, LOG_FILE, MODEL_FILE, SHOTS_FILE

# Separate from the lock on the directory's outputs, so that `report` works during training.
LOCK_FILE = ".mmfsod-training.lock"
# Files may move between starts: a base model is identified by its checksum, and shots by their boxes.
RESUME_IGNORED_KEYS = (
    "work_dir", "base_model", "base_recipe", "pretraining", "log_every", "checkpoint_every", "vis_backends",
    "data.root", "batch.workers", "shots.lists", "feature_cache.max_gb", "roi_cache.max_gb",
    "load_from", "keep_last", "custom_imports", "allow_plugin_changes",
    "plugin_checksums",  # Compared separately, because older runs lack it.
    "model.previous_class_counts",  # Derived from the base model, and read at inference only.
)  # fmt: skip
# The keys that may also change when a finished run is extended.
EXTENSION_KEYS = ("schedule.steps", "schedule.milestones", "param_scheduler")


def get_run_directory(cfg: RunConfig) -> Path:
    """Return `cfg.work_dir`, or by default `work_dirs/RECIPE[_splitS][_Kshot][_seedN]`."""
    words, suffixes = cfg.recipe.split("_"), [f"split{cfg.split}"] if cfg.split else []
    if cfg.stage == "finetune":
        suffixes += [f"{cfg.shots.k}shot"] + ([] if cfg.shots.seed is None else [f"seed{cfg.shots.seed}"])
    name = "_".join(words + [suffix for suffix in suffixes if suffix not in words])
    return Path(cfg.work_dir or f"work_dirs/{name}")


def read_run_config(path: Path) -> RunConfig:
    """Read a run's config.json as data. Unlike `load_config`, it runs none of its `custom_imports`."""
    content = read_json(path)
    try:
        return RunConfig.from_dict(decode_stored_config(content if isinstance(content, dict) else {}))
    except UserError as error:
        raise UserError(f"{path} is not a valid run config: {error}") from error


def lock_run_directory(directory: Path) -> AbstractContextManager[object]:
    """Return a context in which no other run can write a model into `directory`."""
    message = f"Another run is training in {directory}. Stop it, or choose another directory."
    return acquire_lock(directory / LOCK_FILE, message) if is_main_process() else nullcontext()


def initialize_run_directory(
    directory: Path, cfg: RunConfig, shots: LabelSet | None, resume: bool, is_extended: bool = False
) -> None:
    """Write config.json and shots.json, after checking that a run already in `directory` is the same run.

    Args:
        directory: The run directory, which the caller has locked.
        cfg: The run's config.
        shots: The training boxes of a fine-tuning run, or None for a base stage.
        resume: Whether `directory` may contain a started or finished run.
        is_extended: Whether the finished run in `directory` continues with the longer schedule of `cfg`.
    """
    is_finished = (directory / MODEL_FILE).exists()
    is_started = is_finished or (directory / CHECKPOINT_FILE).exists()
    if len(set(all_gather_object((is_started, is_finished)))) > 1:
        raise UserError(f"The nodes see different files in {directory}. Put it on a shared file system.")
    if not is_finished:
        _validate_run_files(directory, is_started)
    if is_started and not resume:
        raise UserError(
            f"{directory} holds a finished model. Choose another directory, or delete it."
            if is_finished
            else f"{directory} holds an unfinished run. Add --resume, or choose another directory."
        )
    if is_started:
        validate_same_run(directory, cfg, shots, is_extended)
    barrier()
    if is_main_process() and (is_extended or not is_finished):
        with lock_directory(directory, wait=True), stage_outputs(directory) as staging_directory:
            for partial_file in directory.glob(f"{PARTIAL_PREFIX}*"):
                if partial_file.suffix in (".pt", ".safetensors", ".json", ".jsonl", ".sha256"):
                    partial_file.unlink(missing_ok=True)
            write_json(staging_directory / CONFIG_FILE, cfg.to_json_data())
            if shots and is_replaceable(directory / SHOTS_FILE):
                write_coco_json(staging_directory / SHOTS_FILE, shots)


def select_training_settings(cfg: RunConfig) -> ConfigValues:
    """Return the settings that determine the weights, and so must not change on resuming."""
    settings = cfg.to_dict()
    # The interval may change, but validation removes images from the training set.
    settings["val_interval"] = "set" if cfg.val_interval else None
    # `fit` only records how it sampled; the boxes themselves are compared.
    for dotted_key in (*RESUME_IGNORED_KEYS, *(() if cfg.data else ("shots.k", "shots.seed"))):
        section, _, key = dotted_key.rpartition(".")
        (settings[section] or {} if section else settings).pop(key, None)
    return settings


def validate_checkpoint_settings(checkpoint: ConfigValues, cfg: RunConfig, source: Path) -> None:
    """Compare `cfg` with the checkpoint's settings, since an edited config.json always equals itself."""
    stored = json.loads(checkpoint.get("settings", "{}"))
    stored = {key: value for key, value in stored.items() if key not in RESUME_IGNORED_KEYS}
    if stored and (changes := diff_configs(stored, select_training_settings(cfg))):
        raise UserError(
            f"{source} was started with other settings ({'; '.join(changes[:5])}). "
            f"Undo these, also in {CONFIG_FILE}, or use a new directory."
        )


def validate_same_run(directory: Path, cfg: RunConfig, shots: LabelSet | None, is_extended: bool) -> None:
    """Raise `UserError` unless the run in `directory` has the settings, shots and plug-in code of `cfg`."""

    def list_boxes(labels: LabelSet) -> Any:
        return labels.classes, [(record.name, record.boxes) for record in labels.records]

    config_path, shots_path = directory / CONFIG_FILE, directory / SHOTS_FILE
    if not config_path.is_file():
        raise UserError(f"{directory} holds a model without a {CONFIG_FILE}. Choose another directory.")
    stored_cfg = read_run_config(config_path)
    changes = diff_configs(*map(select_training_settings, (stored_cfg, cfg)))
    if is_extended:
        changes = [change for change in changes if not change.startswith(EXTENSION_KEYS)]
    if shots and shots_path.exists() and list_boxes(read_coco_json(shots_path)) != list_boxes(shots):
        changes.append(f"the training boxes differ from those in {SHOTS_FILE}")
    if changes:
        lines = "".join(f"\n  {change}" for change in changes[:20])
        hint = f", or continue with `mmfsod train {config_path} --resume`" if cfg.data else ""
        raise UserError(
            f"{directory} was started with other settings. Undo these, or use a new directory{hint}:{lines}"
        )
    if stored_cfg.plugin_checksums is not None and not cfg.allow_plugin_changes:
        checksums = stored_cfg.plugin_checksums.items() ^ (cfg.plugin_checksums or {}).items()
        if modules := ", ".join(sorted({name for name, _ in checksums})):
            raise UserError(
                f"{directory} was started with other plug-in code ({modules}). Restore it, use a new "
                "directory or, if the edit does not affect this run, set allow_plugin_changes=True."
            )


def _validate_run_files(directory: Path, is_started: bool) -> None:
    """Raise `UserError` if the run would replace a user's file."""
    conflicts = [name for name in (CONFIG_FILE, LOG_FILE) if not is_replaceable(directory / name)]
    if is_started and not is_generated_file(directory / CONFIG_FILE):
        conflicts.append(CHECKPOINT_FILE)
    # A started run compares the boxes instead, which allows edited image paths.
    if not is_started and not is_replaceable(directory / SHOTS_FILE):
        conflicts.append(SHOTS_FILE)
    if conflicts:
        raise UserError(
            f"{directory} holds a {conflicts[0]} that is not from a run, or is edited or damaged. "
            "Move it, or choose another directory."
        )
