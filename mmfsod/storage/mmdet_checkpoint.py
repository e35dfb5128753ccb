"""Reading an MMDetection checkpoint and the config text inside it, without running the code of either."""

import ast
from pathlib import Path
from typing import Any

from torch import Tensor

from mmfsod.compat.checkpoint_loader import LOG_GLOBALS
from mmfsod.compat.legacy_checkpoint import load_torch_file
from mmfsod.errors import UserError


class _Placeholder:
    """Replaces each of `LOG_GLOBALS` during unpickling, and discards its arguments and state."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the state dict and the `meta` entry of the MMDetection checkpoint at `path`."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}. Check the path.")
    try:
        content = load_torch_file(path, dict.fromkeys(LOG_GLOBALS, _Placeholder))
        weights = {name.removeprefix("module."): t.detach() for name, t in content["state_dict"].items()}
        return weights, dict(content.get("meta", {}))
    except Exception as error:  # A damaged file can raise any exception type.
        raise UserError(
            f"{path} is damaged, or is not an MMDetection checkpoint of tensors, plain data and logs "
            f"({type(error).__name__}). Download it again, or save its state_dict and meta alone."
        ) from error


def parse_config_text(text: str, source: Path) -> dict[str, Any]:
    """Parse a config that MMDetection dumped, without executing it.

    Args:
        text: Assignments of literals and `dict(...)` calls.
        source: The checkpoint that holds `text`, for the error message.

    Returns:
        The assigned values by name, with tuples as lists.
    """
    try:
        assignments = [node for node in ast.parse(text).body if isinstance(node, ast.Assign)]
        return {ast.unparse(node.targets[0]): _to_value(node.value) for node in assignments}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise UserError(
            f"The config inside {source} is not plain data. Give the file it was trained with as --config."
        ) from error


def _to_value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        return _to_value(node.args[0]) if node.args else {k.arg: _to_value(k.value) for k in node.keywords}
    if isinstance(node, ast.Dict):
        return {k and _to_value(k): _to_value(v) for k, v in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple):
        return [_to_value(item) for item in node.elts]
    return ast.literal_eval(node)
