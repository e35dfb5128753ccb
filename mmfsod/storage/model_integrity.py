"""Detecting damage in a model file: by its checksum, or from its values if it has none."""

import hashlib
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from mmfsod.errors import UserError
from mmfsod.models.backbones.weights import compute_tensor_checksum

# Training leaves no contiguous run of exact zeros this long in the weight matrices. A lost disk extent or an
# incomplete download into a preallocated file does.
MAX_ZERO_RUN_FRACTION, MIN_ZERO_RUN_BLOCKS, BLOCK_SIZE = 0.02, 4, 64


def compute_model_checksum(tensors: Mapping[str, Tensor], description: str) -> str:
    """Return the SHA-256 of the tensors' names, types, shapes and values, and of the JSON `description`."""
    return hashlib.sha256((compute_tensor_checksum(tensors) + description).encode()).hexdigest()


def validate_model_integrity(
    path: Path, tensors: Mapping[str, Tensor], description: str, expected_checksum: str | None
) -> None:
    """Raise `UserError` if the content read from `path` is damaged.

    Args:
        path: The model file, for the message.
        tensors: All tensors of the file.
        description: The JSON in its metadata.
        expected_checksum: The checksum in its metadata, or None if it has none.
    """
    if expected_checksum is not None:
        is_intact = compute_model_checksum(tensors, description) == expected_checksum
        cause = None if is_intact else "its content does not match its checksum"
    else:
        cause = _find_implausible_values(tensors)
    if cause:
        raise UserError(f"{path} is damaged: {cause}. Copy it again, or train the model again.")


def _find_implausible_values(tensors: Mapping[str, Tensor]) -> str | None:
    zero_blocks: list[bool] = []
    for name, tensor in sorted(tensors.items()):  # The order in the file.
        if not torch.isfinite(tensor).all():
            return f"{name} holds NaN or infinite values"
        if name.endswith("weight") and tensor.ndim > 1 and tensor.numel() >= BLOCK_SIZE:
            zero_blocks += (~tensor.flatten().unfold(0, BLOCK_SIZE, BLOCK_SIZE).any(1)).tolist()
    longest_run = max((sum(run) for _, run in groupby(zero_blocks)), default=0)
    if longest_run >= max(MIN_ZERO_RUN_BLOCKS, MAX_ZERO_RUN_FRACTION * len(zero_blocks)):
        return f"{longest_run * BLOCK_SIZE:,} consecutive weights are zero"
    return None
