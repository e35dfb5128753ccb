"""`by_shots` and `by_split` tables: how they merge under inheritance, and how an entry is selected."""

import copy
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from mmfsod.errors import UserError

AXES = ("by_split", "by_shots")
DELETE_KEY = "_delete_"
# Marks a table entry that could not be merged. It is an error only in a run that selects that entry.
CONFLICT_KEY = "_conflict_"


def merge_configs(child: Any, base: Any, strict: bool = True, prefix: str = "") -> Any:
    """Merge as mmengine does, with a table standing for each of its entries.

    A dict over a table updates every entry. A table over a table of the same axis updates the entries that
    it lists. A table over anything else applies to all runs.

    Args:
        child: The overriding value. With `_delete_=True`, it replaces `base`.
        base: The inherited value.
        strict: Whether a dict over a non-dict is an error, as in a config file, or a replacement.
        prefix: The dotted key of the values, for error messages.

    Returns:
        The merged value. Neither argument is modified.
    """
    if not isinstance(child, dict):
        return child
    if child.get(DELETE_KEY):
        # A base that has the marker has not been applied yet: it is a backbone or method file.
        keeps_marker = isinstance(base, dict) and DELETE_KEY in base
        return {key: value for key, value in child.items() if key != DELETE_KEY or keeps_marker}
    (child_axis, child), (base_axis, base) = _normalize_table(child, prefix), _normalize_table(base, prefix)
    if child_axis:
        inherited = base[base_axis] if base_axis == child_axis else {}
        entries = {
            key: _merge_entry(entry, _select_entry(inherited, key) if inherited else base, strict, prefix)
            for key, entry in child[child_axis].items()
        }
        return {child_axis: inherited | entries}
    if base_axis:
        return {base_axis: {k: _merge_entry(child, v, strict, prefix) for k, v in base[base_axis].items()}}
    if not isinstance(base, dict):
        if strict:
            raise UserError(
                f"Cannot merge {child} into {prefix[:-1]}, whose inherited value is {base!r}. "
                "Give the complete value, with _delete_=True."
            )
        return child
    return dict(base) | {
        key: merge_configs(value, base[key], strict, f"{prefix}{key}.") if key in base else value
        for key, value in child.items()
    }


def resolve_tables(node: Any, selection: Mapping[str, Any], prefix: str = "") -> Any:
    """Replace every table in `node` by one of its entries.

    Args:
        node: A config or a section of one.
        selection: The run's value for each axis. The nearest entry is selected, or the lowest without one.
        prefix: The dotted key of `node`, for error messages.

    Returns:
        A copy of `node` without tables.
    """
    if isinstance(node, list | tuple):
        items = [resolve_tables(item, selection, f"{prefix}{index}.") for index, item in enumerate(node)]
        return items if isinstance(node, list) else tuple(items)
    if not isinstance(node, dict):
        return node
    axis, node = _normalize_table(node, prefix)
    if axis:
        return resolve_tables(_select_entry(node[axis], selection.get(axis)), selection, prefix)
    if CONFLICT_KEY in node:
        raise UserError(f"With shots.k={selection.get('by_shots')}: {node[CONFLICT_KEY]}")
    return {k: resolve_tables(v, selection, f"{prefix}{k}.") for k, v in node.items() if k != DELETE_KEY}


def list_selections(node: Any) -> list[dict[str, int]]:
    """Return selections that together reach every table entry in `node`."""
    entries = set(_find_entries(node))
    keys_by_axis = [sorted(key for axis, key in entries if axis == name) or [0] for name in AXES]
    return [dict(zip(AXES, keys, strict=True)) for keys in product(*keys_by_axis)] if entries else []


def _find_entries(node: Any) -> Iterator[tuple[str, int]]:
    if isinstance(node, dict | list | tuple):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            if name in AXES and isinstance(child, dict):
                yield from ((name, int(key)) for key in child if str(key).isdecimal())
            yield from _find_entries(child)


def _merge_entry(child: Any, base: Any, strict: bool, prefix: str) -> Any:
    """A dict with a `type` is complete, so it may replace an entry that is None."""
    if base is None and isinstance(child, dict) and "type" in child:
        return copy.deepcopy(child)
    try:
        return copy.deepcopy(merge_configs(child, base, strict, prefix))
    except UserError as error:
        return {CONFLICT_KEY: str(error)}


def _select_entry(entries: Mapping[int, Any], value: Any) -> Any:
    return entries[min(entries, key=lambda key: abs(key - value) if isinstance(value, int) else key)]


def _normalize_table(node: Any, prefix: str) -> tuple[str | None, Any]:
    """Return the axis of `node`, if it is a table, and `node` with its other keys merged into the entries.

    Assignments such as `_base_.model.contrast.loss_weight = 0.1` add those keys. Later keys take precedence.
    """
    if not isinstance(node, dict) or not any(axis in node for axis in AXES):
        return None, node
    items = [(key, value) for key, value in node.items() if key != DELETE_KEY]
    if len(items) > 1:
        merged: Any = {}
        for key, value in items:
            merged = merge_configs({key: value}, merged, prefix=prefix)
        return _normalize_table(merged, prefix)
    ((axis, entries),) = items
    if not isinstance(entries, dict) or not entries or not all(str(key).isdecimal() for key in entries):
        raise UserError(f"{prefix}{axis} is {entries!r}; expected integer keys, as in {{1: 300, 10: 900}}.")
    return axis, {axis: {int(key): entry for key, entry in entries.items()}}  # JSON keys are strings.
