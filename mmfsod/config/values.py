"""Pure functions on nested config values, which address them by dotted keys such as `schedule.steps`."""

import copy
import difflib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from mmfsod.errors import UserError

ConfigValues = dict[str, Any]
# JSON has no tuples, and MMDetection distinguishes them from lists. This entry lists their dotted keys.
TUPLES_KEY = "tuple_keys"


def flatten_config(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf. Lists and empty dicts are leaves."""
    if isinstance(node, dict) and node:
        for key, value in node.items():
            yield from flatten_config(value, f"{prefix}{key}.")
    else:
        yield prefix[:-1], node


def has_key(values: ConfigValues, dotted_key: str) -> bool:
    """Return whether `values` has a leaf or a dict at `dotted_key`."""
    return any(f"{key}.".startswith(f"{dotted_key}.") for key, _ in flatten_config(values))


def diff_configs(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return one line for each leaf that differs. A tuple equals a list, and a missing key equals None."""
    old, new = (dict(flatten_config(json.loads(json.dumps(values)))) for values in (before, after))
    changed_keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return [f"{key}: {old.get(key)!r} -> {new.get(key)!r}" for key in changed_keys]


def apply_overrides(values: ConfigValues, overrides: Mapping[str, Any]) -> ConfigValues:
    """Return a deep copy of `values` with `overrides`, by dotted key, applied in order.

    Missing keys are created, so the caller must validate the result.
    """

    def set_value(node: Any, keys: list[str], dotted_key: str) -> Any:
        if not keys:
            return copy.deepcopy(overrides[dotted_key])
        key, *remaining_keys = keys
        if node is None and not dotted_key.startswith("model."):  # A module would also need its `type`.
            node = {}
        if isinstance(node, dict):
            return node | {key: set_value(node.get(key, {}), remaining_keys, dotted_key)}
        if isinstance(node, list | tuple) and key.isdecimal() and (index := int(key)) < len(node):
            item = set_value(node[index], remaining_keys, dotted_key)
            return type(node)([*node[:index], item, *node[index + 1 :]])
        content = f"{len(node)} items" if isinstance(node, list | tuple) else repr(node)
        raise UserError(f"Cannot set {dotted_key}: the config has no {key!r} there. It has: {content}.")

    values = copy.deepcopy(values)
    for dotted_key in overrides:
        values = set_value(values, dotted_key.split("."), dotted_key)
    return values


def suggest_key(key: str, valid_keys: Iterable[str]) -> str:
    """Return a sentence that names the valid key nearest to `key`, or the valid keys if none is similar."""
    valid_keys = list(valid_keys)
    if matches := difflib.get_close_matches(key, valid_keys, n=1):
        return f"Did you mean {matches[0]!r}?"
    ranked_keys = difflib.get_close_matches(key, valid_keys, n=8, cutoff=0)
    return f"The nearest valid keys are: {', '.join(ranked_keys) or 'none'}."


def list_tuple_keys(node: Any, prefix: str = "") -> list[str]:
    """Return the dotted keys of all tuples in `node`."""
    if not isinstance(node, dict | list | tuple):
        return []
    children = node.items() if isinstance(node, dict) else enumerate(node)
    nested_keys = [key for name, child in children for key in list_tuple_keys(child, f"{prefix}{name}.")]
    return [prefix[:-1], *nested_keys] if isinstance(node, tuple) else nested_keys


def restore_tuples(node: Any, tuple_keys: Collection[str], prefix: str = "") -> Any:
    """Return a copy of the JSON data `node`, in which the lists at `tuple_keys` are tuples."""
    if isinstance(node, dict):
        return {key: restore_tuples(value, tuple_keys, f"{prefix}{key}.") for key, value in node.items()}
    if not isinstance(node, list):
        return node
    items = [restore_tuples(item, tuple_keys, f"{prefix}{index}.") for index, item in enumerate(node)]
    return tuple(items) if prefix[:-1] in tuple_keys else items
