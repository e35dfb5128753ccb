"""Importing a user's modules, and identifying the version of their code that a run uses."""

import ast
import hashlib
import importlib
import logging
import site
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from mmfsod.config.components import SECTIONS, find_component_class
from mmfsod.config.schema import CustomImportsConfig, RunConfig
from mmfsod.errors import UserError, describe_exception

STACK_PACKAGES = {"mmfsod", "mmdet", "mmcv", "mmengine", "torch", "torchvision", "timm"}
logger = logging.getLogger(__name__)


def import_plugins(cfg: CustomImportsConfig, config_directory: Path | None = None) -> None:
    """Import the modules that a config file or a command line names. Never pass names from a model file.

    Args:
        cfg: Module names, or the paths of .py files.
        config_directory: A directory to search after `sys.path` and the current directory.
    """
    # A plug-in may replace a built-in type, so those are registered first.
    for section in SECTIONS:
        find_component_class(section, None)
    for name in cfg.names:
        file_directory = Path(name).expanduser().parent if name.endswith(".py") else None
        for directory in filter(None, (file_directory, Path(), config_directory)):
            if str(directory.absolute()) not in sys.path:
                sys.path.append(str(directory.absolute()))  # Loader processes inherit it.
        importlib.invalidate_caches()
        try:
            module = importlib.import_module(_get_module_name(name))
        except Exception as error:  # A module may raise anything.
            if isinstance(error, ImportError) and cfg.allow_failed_imports:
                logger.warning("Warning: the plug-in %s was not imported (%s).", name, error)
                continue
            raise UserError(
                f"Cannot import the plug-in {name}: {describe_exception(error)}. Plug-ins are searched for "
                "on PYTHONPATH, in the current directory and beside the config file."
            ) from error
        candidates = [Path(name).expanduser(), (config_directory or Path()) / name]
        if file_directory and Path(module.__file__ or "").resolve() not in map(Path.resolve, candidates):
            raise UserError(f"Cannot import the plug-in {name}: {module!r} has its name. Rename the file.")


def compute_plugin_checksums(cfg: RunConfig) -> dict[str, str]:
    """Return a checksum of each plug-in module that affects the run, by module name.

    These are the modules that define the config's types, those in `custom_imports` that register nothing
    (and so can only patch), and the user's modules that they import. Comments and layout do not count.
    """
    values = cfg.to_dict()
    classes = [find_component_class(key, name) for key in SECTIONS for name in _list_types(values[key])]
    roots = {base.__module__ for cls in classes for base in getattr(cls, "__mro__", ())}
    registering_modules = {
        cls.__module__
        for section in SECTIONS.values()
        for registry in section.registries
        for cls in (*registry.module_dict.values(), *registry.root.module_dict.values())
    }
    listed = list(map(_get_module_name, cfg.custom_imports.names if cfg.custom_imports else ()))
    packages = {name.partition(".")[0] for name in listed}
    roots.update(n for n in listed if registering_modules.isdisjoint(_parse_user_modules([n], packages)))
    return {
        name: hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]
        for name, tree in sorted(_parse_user_modules(roots, packages).items())
    }


def _get_module_name(name: str) -> str:
    return Path(name).stem if name.endswith(".py") else name


def _list_types(node: Any) -> Iterator[Any]:
    if isinstance(node, dict):
        yield from (node[key] for key in ("type", "constructor") if key in node)
        node = list(node.values())
    for child in node if isinstance(node, list | tuple) else ():
        yield from _list_types(child)


def _parse_user_modules(roots: Iterable[str], listed_packages: Collection[str]) -> dict[str, ast.Module]:
    """Follow the imports of `roots`. An installed package counts only if it is in `listed_packages`."""
    library_directories = (site.getusersitepackages(), *site.getsitepackages())
    excluded_packages = STACK_PACKAGES | sys.stdlib_module_names | {"__main__"}
    pending, trees = list(roots), {}
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        spec = None if name in trees or package in excluded_packages else _find_spec(name)
        if spec is None or not (file := spec.origin or "").endswith(".py"):
            continue
        if file.startswith(library_directories) and package not in listed_packages:
            continue
        try:
            trees[name] = ast.parse(Path(file).read_bytes())
        except (OSError, SyntaxError) as error:
            raise UserError(f"The plug-in {file} cannot be read ({error}).") from error
        for node in ast.walk(trees[name]):
            if isinstance(node, ast.Import):
                pending += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # A relative import beyond the top-level package.
                    parent = resolve_name("." * node.level + (node.module or ""), spec.parent)
                    pending += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return trees


def _find_spec(name: str) -> ModuleSpec | None:
    """Find a module without importing anything. One that a function imports may not be loaded yet."""
    parent_name = name.rpartition(".")[0]
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not parent_name:
        return find_spec(name)
    parent = _find_spec(parent_name)
    directories = parent.submodule_search_locations if parent else None
    with suppress(KeyError):  # Raised for a namespace package whose parent is not loaded.
        return PathFinder.find_spec(name, directories) if directories else None
    return None
