"""Validation of `paramwise_cfg.custom_keys`, whose valid keys depend on the model's parameter names."""

import difflib
import logging
from collections.abc import Iterable

from torch import nn

from mmfsod.errors import UserError

logger = logging.getLogger(__name__)


def validate_custom_keys(custom_keys: Iterable[str], model: nn.Module) -> None:
    """Reject a key that misspells a substring of a parameter name, and warn about other unmatched keys.

    A recipe's keys legitimately match nothing after its backbone has been replaced.
    """
    names = [name for name, _ in model.named_parameters()]
    for key in custom_keys:
        if not any(key in name for name in names):
            depth, paths = key.count(".") + 1, [name.split(".") for name in names]
            candidates = {
                ".".join(path[index : index + depth]) for path in paths for index in range(len(path))
            }
            message = f"optim_wrapper.paramwise_cfg.custom_keys.{key} matches no parameter of the model."
            if matches := difflib.get_close_matches(key, candidates, n=1, cutoff=0.75):
                raise UserError(f"{message} Did you mean {matches[0]!r}?")
            logger.warning("%s It has no effect.", message)
