"""Hooks into mmengine's config inheritance, which has no extension points.

mmengine resolves `_base_ = "package::file"` through `pkg_resources`, which no longer exists, merges dicts by
a fixed rule, and rejects a key that two bases define.
"""

import ast
import copy
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict

from mmfsod.compat.attributes import replace_attributes

PREFIX = "mmfsod::"


@dataclass
class ConfigLayer:
    """One file of an inheritance tree."""

    path: Path
    child_path: Path | None  # The file that lists this one in `_base_`.
    unread_base_count: int = 0
    inherited: dict[str, Any] = field(default_factory=dict)  # The merged bases.
    assigned: dict[str, Any] = field(default_factory=dict)  # The variables that the file itself assigns.
    merged: dict[str, Any] = field(default_factory=dict)  # `assigned` merged into `inherited`.
    referenced_names: set[str] = field(default_factory=set)  # The variables that the file reads.


def resolve_shipped_bases(find_file: Callable[[str], Path]) -> AbstractContextManager[None]:
    """Return a context in which a base named `mmfsod::NAME` is the file `find_file(NAME)`."""
    original = Config._get_cfg_path

    def get_path(base: str, filename: str) -> tuple[str, str | None]:
        if base.startswith(PREFIX):
            return str(find_file(base.removeprefix(PREFIX))), None
        return original(base, filename)

    return replace_attributes(Config, _get_cfg_path=staticmethod(get_path))


@contextmanager
def override_merging(merge: Callable[..., Any]) -> Iterator[list[ConfigLayer]]:
    """Within the block, all merging calls `merge(child, base, strict=...)`, and later bases take precedence.

    Yields:
        A list that receives each file that is read, bases first.
    """
    layers: list[ConfigLayer] = []
    stack: list[ConfigLayer] = []
    original_read, original_list_bases = Config._file2dict, Config._get_base_files

    def read_file(filename: str, *args: Any, **kwargs: Any) -> Any:
        stack.append(ConfigLayer(Path(filename).resolve(), stack[-1].path if stack else None))
        values, *metadata = original_read(filename, *args, **kwargs)
        layers.append(stack.pop())
        if stack:  # mmengine receives all bases as the last one, so that it finds no duplicate key.
            child = stack[-1]
            child.inherited = merge(values, child.inherited, strict=False)
            child.unread_base_count -= 1
            values = {} if child.unread_base_count else child.inherited
        return values, *metadata

    def list_bases(preprocessed_filename: str) -> list[str]:
        layer, bases = stack[-1], original_list_bases(preprocessed_filename)
        layer.unread_base_count = len(bases)
        if layer.path.suffix == ".py":
            nodes = ast.walk(ast.parse(Path(preprocessed_filename).read_bytes()))
            layer.referenced_names = {
                *(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)),
                *re.findall(r"_base_(?:\.|\[['\"])(\w+)", layer.path.read_text(encoding="utf-8")),
            }
        return bases

    def merge_file(child: dict[str, Any], base: ConfigDict) -> ConfigDict:
        merged = merge(child, base.to_dict(), strict=True)
        stack[-1].assigned, stack[-1].merged = child, copy.deepcopy(merged)
        return ConfigDict(merged)

    def merge_in_place(base: ConfigDict, child: dict[str, Any]) -> None:
        merged = merge(ConfigDict(child).to_dict(), base.to_dict(), strict=False)
        base.clear()
        base.update(merged)

    with (
        replace_attributes(
            Config,
            _file2dict=staticmethod(read_file),
            _get_base_files=staticmethod(list_bases),
            _merge_a_into_b=staticmethod(merge_file),
        ),
        replace_attributes(ConfigDict, merge=merge_in_place),
    ):
        yield layers
