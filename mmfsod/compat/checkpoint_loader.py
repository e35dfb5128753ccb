"""mmengine cannot read its own checkpoints, because their logs fail `torch.load(weights_only=True)`."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner.checkpoint import CheckpointLoader, load_from_local

from mmfsod.compat.legacy_checkpoint import is_legacy_file, load_torch_file


def _get_statistics_method(owner: Any, name: str) -> Any:
    """Replaces `getattr`, through which a pickled `HistoryBuffer` references its methods."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise TypeError(f"The checkpoint references the attribute {name!r}, which is not part of a log.")
    return getattr(owner, name)


# The globals that MMDetection's pickled logs reference, by qualified name.
LOG_GLOBALS: dict[str, Any] = {
    "mmengine.logging.history_buffer.HistoryBuffer": HistoryBuffer,
    "builtins.getattr": _get_statistics_method,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    **{
        f"numpy.{core}.multiarray.{name}": getattr(import_module("numpy._core.multiarray"), name)
        for core in ("core", "_core")
        for name in ("_reconstruct", "scalar")
    },
}


def load_local_checkpoint(filename: str, map_location: Any = None) -> Any:
    """mmengine's `load_from_local`, which also accepts logs and torch's pre-1.6 format."""
    path = Path(filename).expanduser()
    if path.is_file() and is_legacy_file(path):
        return load_torch_file(path, LOG_GLOBALS)
    numeric_dtypes = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"}
    with torch.serialization.safe_globals([*numeric_dtypes, *((v, k) for k, v in LOG_GLOBALS.items())]):
        return load_from_local(filename, map_location)


def register_checkpoint_loader() -> None:
    """Use `load_local_checkpoint` for paths, unless the user has registered another loader."""
    if CheckpointLoader._schemes.get("") is load_from_local:
        CheckpointLoader.register_scheme("", load_local_checkpoint, force=True)
