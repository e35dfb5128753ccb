"""Resolving a config file, its overrides and its tables into a `RunConfig`."""

import difflib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmfsod.compat.config_bases import ConfigLayer, override_merging, resolve_shipped_bases  # isort: skip
from mmengine.config import Config

from mmfsod.config.plugins import import_plugins
from mmfsod.config.pretrained_settings import add_pretrained_settings
from mmfsod.config.recipes import CONFIG_DIRECTORY, find_config, list_recipes
from mmfsod.config.schema import (
    UNSUPPORTED_KEY_HINTS,
    BatchConfig,
    RunConfig,
    ShotsConfig,
    decode_stored_config,
    parse_custom_imports,
    validate_keys,
)
from mmfsod.config.tables import list_selections, merge_configs, resolve_tables
from mmfsod.config.values import ConfigValues, apply_overrides, flatten_config
from mmfsod.errors import UserError

# A variable whose name is this similar to a key's is a misspelling of it, even if the file reads it.
MIN_MISSPELLING_SIMILARITY = 0.8


def load_config(
    name: str | Path, overrides: Mapping[str, Any] | None = None, infer_settings: bool = True
) -> RunConfig:
    """Read, resolve and validate a config.

    Args:
        name: A recipe's name, a config file or a run's config.json.
        overrides: Values by dotted key. `data.split` and `shots.k` also select the entries of tables.
        infer_settings: Whether a base stage gets the settings that follow from its pretrained backbone.

    Returns:
        The config. For a config.json, `work_dir` is the directory of that file.
    """
    path = find_config(name)
    values, layers = _read_layers(path)
    is_stored_run = path.suffix == ".json" and "recipe" in values
    if is_stored_run:
        values = decode_stored_config(values) | {"work_dir": str(path.parent)}
    else:
        values = {key: value for key, value in values.items() if not _is_helper_variable(key, layers)}
        values["recipe"] = path.stem
        if isinstance(base_recipe := values.get("base_recipe"), str) and base_recipe not in list_recipes():
            values["base_recipe"] = str(find_config(base_recipe, relative_to=path.parent).resolve())
    cfg = resolve_config(values, overrides or {}, None if is_stored_run else path.parent)
    return add_pretrained_settings(cfg, is_stored_run) if infer_settings else cfg


def resolve_config(
    values: ConfigValues, overrides: Mapping[str, Any], config_directory: Path | None = None
) -> RunConfig:
    """Apply `overrides` to `values`, resolve the tables of both, import the plug-ins, and validate.

    Args:
        values: The variables of a config file.
        overrides: Values by dotted key. Modules under `custom_imports.imports` add to those of `values`.
        config_directory: A directory in which plug-ins are also searched for.
    """

    def select_entries(source: ConfigValues, selection: ConfigValues) -> ConfigValues:
        resolved = resolve_tables(source, selection)
        for key, value in overrides.items():
            if source is values or key.split(".")[0] in source:
                resolved = apply_overrides(resolved, {key: resolve_tables(value, selection, f"{key}.")})
        return resolve_tables(resolved, selection)

    selection: ConfigValues = {}
    for _ in range(2):  # shots.k may itself be a table by split, or data.split a table by shots.
        sections = select_entries({key: values.get(key) or {} for key in ("data", "shots")}, selection)
        leaves = dict(flatten_config(sections))
        selection = {"by_split": leaves.get("data.split"), "by_shots": leaves.get("shots.k", ShotsConfig().k)}
    selected = select_entries(values, selection)
    if selected.get("custom_imports"):
        imports = parse_custom_imports(selected["custom_imports"])
        if values.get("custom_imports") and "custom_imports.imports" in overrides:
            names = dict.fromkeys([*parse_custom_imports(values["custom_imports"]).names, *imports.names])
            imports = imports.model_copy(update={"imports": list(names)})
        import_plugins(imports, config_directory)
        selected["custom_imports"] = imports.model_dump()
    cfg = RunConfig.from_dict(selected)
    if cfg.auto_scale_lr and cfg.auto_scale_lr.base_batch_size is None:
        batch = resolve_tables(values.get("batch") or {}, selection)
        cfg = cfg.replace({"auto_scale_lr.base_batch_size": batch.get("total", BatchConfig().total)})
    for other_selection in list_selections([values, list(overrides.values())]):
        other_values = {}
        with suppress(
            UserError
        ):  # An entry that cannot be merged or overridden fails only if it is selected.
            other_values = select_entries(values, other_selection)
        validate_keys(other_values)
    return cfg


def get_table_selection(cfg: RunConfig) -> ConfigValues:
    """Return the values by which `cfg` selects table entries."""
    return {"by_split": cfg.split, "by_shots": cfg.shots.k}


def get_test_settings(values: ConfigValues) -> ConfigValues:
    """Return the values under `test_size` and `model.test_cfg`, by dotted key."""
    prefixes = ("test_size.", "model.test_cfg.")
    return {key: value for key, value in flatten_config(values) if key.startswith(prefixes)}


def read_user_test_settings(name: str | Path, cfg: RunConfig) -> ConfigValues:
    """Find the test settings that a user's config files set, as opposed to those of shipped recipes.

    Args:
        name: A recipe's name or a config file.
        cfg: The result of `load_config(name)`.

    Returns:
        Values by dotted key. A key that the files delete has the value None.
    """

    def resolve_test_settings(variables: ConfigValues) -> ConfigValues:
        sections = {key: variables[key] for key in ("test_size", "model") if key in variables}
        return get_test_settings(resolve_tables(sections, get_table_selection(cfg)))

    def is_shipped(path: Path | None) -> bool:
        return path is not None and path.is_relative_to(CONFIG_DIRECTORY.resolve())

    shipped: ConfigValues = {}
    assigned: ConfigValues = {}
    for layer in _read_layers(find_config(name))[1]:
        if not is_shipped(layer.path):
            assigned |= resolve_test_settings(layer.assigned)
        elif not is_shipped(layer.child_path):
            shipped = merge_configs(layer.merged, shipped, strict=False)
    inherited, values = resolve_test_settings(shipped), get_test_settings(cfg.to_dict())
    # An in-place edit of `_base_` assigns no variable, and shows only as a difference.
    return {
        key: values.get(key)
        for key in inherited | values
        if key in assigned or values.get(key) != inherited.get(key)
    }


def read_config_file(path: Path) -> ConfigValues:
    """Return the variables of an mmengine config file after inheritance, without validation."""
    return _read_layers(path)[0]


def _is_helper_variable(name: str, layers: list[ConfigLayer]) -> bool:
    """A helper variable starts with an underscore, or is read by a config file and resembles no key."""
    if name.startswith("_"):
        return True
    is_read = any(name in layer.referenced_names for layer in layers) and name not in UNSUPPORTED_KEY_HINTS
    return is_read and not difflib.get_close_matches(
        name, RunConfig.model_fields, 1, MIN_MISSPELLING_SIMILARITY
    )


def _read_layers(path: Path) -> tuple[ConfigValues, list[ConfigLayer]]:
    try:
        with resolve_shipped_bases(find_config), override_merging(merge_configs) as layers:
            return Config.fromfile(path, import_custom_modules=False, lazy_import=False).to_dict(), layers
    except UserError:
        raise
    except Exception as error:  # A config is Python, and may raise anything.
        raise UserError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
