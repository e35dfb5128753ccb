"""Support for hooks that are written for mmengine's runner: which ones can run, and their state."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.logging import HistoryBuffer

from mmfsod.config.values import ConfigValues
from mmfsod.errors import UserError
from mmfsod.storage.checkpoint import decode_plain_data, encode_plain_data

# By cause: the hooks that would fail or do nothing in this runner.
UNSUPPORTED_HOOKS = {
    "writes pickled checkpoints. Use checkpoint_every, keep_last and val_interval": ("CheckpointHook",),
    "is always registered. Remove it": ("ParamSchedulerHook",),
    "checks num_classes, which mmfsod derives from the data. Remove it": ("NumClassCheckHook",),
    "acts between epochs, and a run is one epoch of schedule.steps steps. Remove it": (
        "PipelineSwitchHook", "YOLOXModeSwitchHook", "SetEpochInfoHook", "SyncNormHook",
        "DistSamplerSeedHook", "RFSearchHook",
    ),
    "needs MMDetection's data sets. Use `mmfsod test --show-dir`": (
        "DetVisualizationHook", "TrackVisualizationHook", "GroundingVisualizationHook",
        "NaiveVisualizationHook", "PrepareTTAHook",
    ),
    "needs a model with a teacher and a student. Use EMAHook": ("MeanTeacherHook",),
}  # fmt: skip
# `EarlyStoppingHook` has state, but does not add it to checkpoints.
EARLY_STOPPING_FIELDS = ("wait_count", "best_score")


def validate_hooks(hooks: Sequence[ConfigValues], has_validation: bool) -> None:
    """Raise `UserError` for a dict of `custom_hooks` that cannot have its effect."""
    for name in (str(hook.get("type")).rpartition(".")[2] for hook in hooks):
        for cause, names in UNSUPPORTED_HOOKS.items():
            if name in names:
                raise UserError(f"custom_hooks has {name}, which {cause}.")
        if name == "EarlyStoppingHook" and not has_validation:
            raise UserError("custom_hooks has EarlyStoppingHook, which needs validation. Set val_interval.")


def is_external_hook(hook: Hook) -> bool:
    """Return whether `hook` may read mmengine's message hub and write to its logger."""
    return not type(hook).__module__.startswith("mmfsod.")


def get_runtime_state(runner: Any) -> ConfigValues:
    """Return the state of the message hub and of early stopping, as tensors and plain data."""
    hub = runner.message_hub.state_dict()
    info = {}
    for key, value in hub["runtime_info"].items():
        try:
            info[key] = encode_plain_data(value, key)
        except UserError:  # The hub also passes live objects between hooks.
            continue
    stopping_hooks = [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]
    return {
        "scalars": {
            key: dict(zip(("values", "counts"), map(torch.from_numpy, buffer.data), strict=True))
            for key, buffer in hub["log_scalars"].items()
        },
        "info": info,
        "early_stopping": [
            {field: float(getattr(hook, field)) for field in EARLY_STOPPING_FIELDS} for hook in stopping_hooks
        ],
    }


def load_runtime_state(runner: Any, state: ConfigValues) -> None:
    """Restore the result of `get_runtime_state`."""
    for key, history in state["scalars"].items():
        runner.message_hub.log_scalars[key] = HistoryBuffer(
            history["values"].numpy(), history["counts"].numpy()
        )
    runner.message_hub.update_info_dict(decode_plain_data(state["info"]))
    stopping_hooks = [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]
    for hook, fields in zip(stopping_hooks, state["early_stopping"], strict=True):
        hook.wait_count, hook.best_score = int(fields["wait_count"]), fields["best_score"]
