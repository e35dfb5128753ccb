"""The state from which a run starts: nothing, a checkpoint, or a finished run that gets more steps."""

import json
import logging
import shutil
from pathlib import Path

from mmengine.dist import barrier, is_main_process

from mmfsod.config.schema import RunConfig
from mmfsod.config.values import ConfigValues, diff_configs
from mmfsod.data.records import LabelSet
from mmfsod.errors import UserError
from mmfsod.files import atomic_path
from mmfsod.ownership import is_generated_file
from mmfsod.staging import lock_directory
from mmfsod.storage.checkpoint import load_checkpoint, save_checkpoint
from mmfsod.storage.filenames import (
    BEST_DIRECTORY,
    CHECKPOINT_FILE,
    CONFIG_FILE,
    LOG_FILE,
    METRICS_FILE,
    MODEL_FILE,
    PREDICTIONS_FILE,
    TEST_LABELS_FILE,
)
from mmfsod.storage.kept_models import list_kept_models
from mmfsod.storage.model_file import load_model, read_model_info
from mmfsod.storage.run_directory import (
    get_run_directory,
    initialize_run_directory,
    select_training_settings,
    validate_checkpoint_settings,
    validate_same_run,
)

logger = logging.getLogger(__name__)


def find_resumed_directory(path: Path) -> Path:
    """Return the run directory that `--resume path` names, directly or by one of its files."""
    if not path.exists() or (path.is_dir() and not (path / CONFIG_FILE).is_file()):
        raise UserError(f"--resume {path}: there is no run. Give a run directory or its {CHECKPOINT_FILE}.")
    if path.is_file() and path.suffix != ".pt":
        raise UserError(
            f"--resume {path}: expected a run directory or its {CHECKPOINT_FILE}. To start from the weights "
            "of a model, set load_from; `mmfsod convert` turns an MMDetection checkpoint into a model."
        )
    return path if path.is_dir() else path.parent


def prepare_run(cfg: RunConfig, labels: LabelSet, resume: bool | Path, extend: bool) -> None:
    """Initialize the locked run directory, and put the checkpoint to start from there, if there is one.

    Args:
        cfg: The run's config.
        labels: The training boxes.
        resume: Whether to continue the run in the directory, or the run or checkpoint file to continue.
        extend: Whether a finished run continues if `cfg` has more steps.
    """
    directory, shots = get_run_directory(cfg), labels if cfg.stage == "finetune" else None
    source_directory = find_resumed_directory(resume) if isinstance(resume, Path) else directory
    source = resume if isinstance(resume, Path) and resume.is_file() else source_directory / CHECKPOINT_FILE
    is_own = source.resolve() == (directory / CHECKPOINT_FILE).resolve()
    is_started = (directory / MODEL_FILE).exists() or (directory / CHECKPOINT_FILE).exists()
    if is_started and not is_own:
        raise UserError(
            f"{directory} already holds a run. Continue that with --resume alone, or give another --work-dir."
        )
    if not is_started and (cfg.val_interval or cfg.keep_last) and (kept := list_kept_models(directory)):
        raise UserError(f"{kept[0]} is from another run. Move it, or choose another directory.")
    model_path = source_directory / MODEL_FILE
    is_finished = source.name == CHECKPOINT_FILE and model_path.exists()
    is_extended = bool(resume) and extend and is_finished and _count_steps(model_path) < cfg.schedule.steps
    if is_own and not is_extended:
        initialize_run_directory(directory, cfg, shots, bool(resume))
        return

    if not is_extended and (is_finished or not source.exists()):
        problem = "is finished. Raise schedule.steps to extend it" if is_finished else "has no checkpoint"
        raise UserError(f"The run in {source_directory} {problem}.")
    checkpoint = load_checkpoint(source) if source.exists() else None
    if (source_directory / CONFIG_FILE).exists() or not (checkpoint and "settings" in checkpoint):
        validate_same_run(source_directory, cfg, shots, is_extended)
    if is_extended:
        _validate_label_counts(model_path, labels)
        checkpoint = _build_extension_checkpoint(model_path, checkpoint, cfg)
    assert checkpoint is not None
    validate_checkpoint_settings(checkpoint, cfg, source)
    if not is_own:
        initialize_run_directory(directory, cfg, shots, resume=False)
    barrier()
    if is_main_process():
        save_checkpoint(directory / CHECKPOINT_FILE, checkpoint)
        best_model = Path(BEST_DIRECTORY, MODEL_FILE)
        if not is_own and cfg.val_interval and (source_directory / best_model).exists():
            with atomic_path(directory / best_model) as partial_path:
                shutil.copyfile(source_directory / best_model, partial_path)
    if is_own:
        # A kill before the model has moved leaves a finished run, which the same command extends.
        initialize_run_directory(directory, cfg, shots, resume=True, is_extended=True)
        if is_main_process():
            _archive_finished_model(directory, checkpoint["step"])
    barrier()


def _count_steps(model_path: Path) -> float:
    """Return the length that the model's run was configured with, even if it stopped early."""
    provenance = read_model_info(model_path).provenance
    return provenance.get("scheduled_steps") or provenance.get("steps") or float("inf")


def _validate_label_counts(model_path: Path, labels: LabelSet) -> None:
    """A base stage that kept no checkpoint has no other record of its labels."""
    provenance = read_model_info(model_path).provenance
    counts = {"images": len(labels.records), "boxes": sum(len(record.boxes) for record in labels.records)}
    if changes := diff_configs({key: provenance.get(key) for key in counts}, counts):
        raise UserError(
            f"{model_path.parent} was started with other labels ({'; '.join(changes)}). "
            "Restore them, or start a new run with load_from."
        )


def _build_extension_checkpoint(
    model_path: Path, checkpoint: ConfigValues | None, cfg: RunConfig
) -> ConfigValues:
    step = read_model_info(model_path).provenance["steps"]
    logger.info("Extending the finished run from %d to %d steps.", step, cfg.schedule.steps)
    if checkpoint is None or checkpoint["step"] != step:
        logger.warning(
            "Warning: the run kept no checkpoint, so the optimizer's and hooks' state starts again. "
            "A run with keep_last or val_interval keeps one."
        )
        log_path = model_path.with_name(LOG_FILE)
        try:
            lines = log_path.read_text(encoding="utf-8").splitlines() if log_path.exists() else []
            history = [json.loads(line) for line in lines]
        except ValueError as error:
            raise UserError(f"{log_path} is not a training log ({error}). Restore or delete it.") from error
        weights = dict(load_model(model_path)[0].state_dict())
        checkpoint = {"step": step, "inputs": {}, "model": weights, "optimizer": None, "history": history}
    settings = json.dumps(select_training_settings(cfg))
    return checkpoint | {"settings": settings, "schedulers": None, "is_stopped": False}


def _archive_finished_model(directory: Path, step: int) -> None:
    """A finished model is never overwritten, and its scores must not be taken for the new model's."""
    archive = directory / f"finished_{step}"
    if (archive / MODEL_FILE).exists():
        raise UserError(f"{archive} already holds a model. Move it, then run the command again.")
    with lock_directory(directory, wait=True):
        archive.mkdir(exist_ok=True)
        scores = [directory / name for name in (TEST_LABELS_FILE, PREDICTIONS_FILE, METRICS_FILE)]
        for path in (*filter(is_generated_file, scores), directory / MODEL_FILE):
            path.rename(archive / path.name)
    logger.info("The finished model is now in %s.", archive)
