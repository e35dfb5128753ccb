"""`checkpoint.pt`: the state from which an interrupted run resumes, as tensors and built-in types."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmfsod.errors import UserError
from mmfsod.files import atomic_path
from mmfsod.models.backbones.weights import compute_tensor_checksum

FORMAT_VERSION = 1
# A numpy array is stored as a dict with this key, whose value is a tensor.
ARRAY_KEY = "__numpy__"


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` atomically, with its format version and checksum."""
    content = {**content, "format_version": FORMAT_VERSION}
    content["checksum"] = compute_tensor_checksum(_flatten_to_tensors(content))
    # With a Python file object, a full disk raises an OSError.
    with atomic_path(path) as partial_path, partial_path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Return the content of the checkpoint at `path`, on the CPU. Raises `UserError` if it is damaged."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has checkpoint format {content['format_version']}. Upgrade mmfsod.")
        if content.pop("checksum") != compute_tensor_checksum(_flatten_to_tensors(content)):
            raise ValueError("wrong checksum")
    except UserError:
        raise
    except Exception as error:  # A damaged file can raise any exception type.
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain data ({type(error).__name__}). "
            "Delete it to restart the run."
        ) from error
    return content


def encode_plain_data(node: Any, name: str) -> Any:
    """Return a copy of `node` that `load_checkpoint` can read: built-in types, and tensors on the CPU.

    Raises:
        UserError: `node` holds another object. The message gives its path, which starts with `name`.
    """
    if torch.is_tensor(node):
        return node.detach().cpu()
    if isinstance(node, np.ndarray) and node.dtype.kind in "biuf":
        return {ARRAY_KEY: torch.from_numpy(node.copy())}
    if isinstance(node, np.generic):
        return encode_plain_data(node.item(), name)
    if isinstance(node, dict):
        return {encode_plain_data(k, name): encode_plain_data(v, f"{name}.{k}") for k, v in node.items()}
    if isinstance(node, list | tuple):
        items = [encode_plain_data(item, f"{name}.{index}") for index, item in enumerate(node)]
        return items if isinstance(node, list) else tuple(items)
    if node is None or type(node) in (bool, int, float, str):
        return node
    raise UserError(
        f"A hook put a {type(node).__name__} into {name}. A checkpoint holds only tensors, arrays, numbers, "
        "strings, lists and dicts; convert it in before_save_checkpoint."
    )


def decode_plain_data(node: Any) -> Any:
    """Return the result of `encode_plain_data` with its numpy arrays restored."""
    if isinstance(node, dict):
        return node[ARRAY_KEY].numpy() if ARRAY_KEY in node else {k: decode_plain_data(node[k]) for k in node}
    return type(node)(map(decode_plain_data, node)) if isinstance(node, list | tuple) else node


def _flatten_to_tensors(node: Any, name: str = "") -> dict[str, torch.Tensor]:
    """Return all leaves by path. A leaf that is not a tensor is encoded as the bytes of its `repr`."""
    if isinstance(node, dict):
        return dict(leaf for key in node for leaf in _flatten_to_tensors(node[key], f"{name}/{key}").items())
    if torch.is_tensor(node):
        return {name: node}
    return {name: torch.asarray(bytearray(repr(node), "utf-8"), dtype=torch.uint8)}
