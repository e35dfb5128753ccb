"""The models that a run keeps besides its final one. Each has a directory, which `test` can write into."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from mmfsod.ownership import is_replaceable
from mmfsod.storage.filenames import BEST_DIRECTORY, METRICS_FILE, MODEL_FILE, PREDICTIONS_FILE
from mmfsod.storage.model_file import ModelInfo, save_model


def list_step_models(directory: Path) -> list[Path]:
    """Return the files `step_N/model.safetensors` of a run directory, by ascending N."""
    paths = [p for p in directory.glob(f"step_*/{MODEL_FILE}") if re.fullmatch("step_[0-9]+", p.parent.name)]
    return sorted(paths, key=_get_step)


def list_kept_models(directory: Path) -> list[Path]:
    """Return the best model of a run directory, if it has one, and its step models."""
    return [*directory.glob(f"{BEST_DIRECTORY}/{MODEL_FILE}"), *list_step_models(directory)]


def save_kept_models(
    directory: Path, tensors: Mapping[str, Tensor], info: ModelInfo, is_best: bool, keep_last: int
) -> None:
    """Write the model of a step, and delete the models that it supersedes.

    Args:
        directory: The run directory.
        tensors: The state dict.
        info: The description. Its provenance gives the step.
        is_best: Whether the model replaces the best one.
        keep_last: The number of step models to keep.
    """
    step = info.provenance["steps"]
    if is_best:
        _delete_scores(directory / BEST_DIRECTORY)
        save_model(directory / BEST_DIRECTORY / MODEL_FILE, tensors, info)
    if keep_last:
        save_model(directory / f"step_{step}" / MODEL_FILE, tensors, info)
        for path in [path for path in list_step_models(directory) if _get_step(path) <= step][:-keep_last]:
            path.unlink()
            with suppress(OSError):  # The results of `test` stay.
                path.parent.rmdir()


def _get_step(path: Path) -> int:
    return int(path.parent.name.removeprefix("step_"))


def _delete_scores(directory: Path) -> None:
    """They would be taken for the scores of the model that replaces theirs."""
    for name in (METRICS_FILE, PREDICTIONS_FILE):
        if is_replaceable(directory / name):
            (directory / name).unlink(missing_ok=True)
