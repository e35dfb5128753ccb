"""The valid keys inside mmengine dicts: the model, transforms, the optimizer, hooks and logging backends.

A dict with a registered `type` accepts the parameters of that class's constructor. For a parameter that
takes a dict without a `type`, a class declares the keys in its `argument_keys` attribute, which maps the
parameter's name to a `KeySpec`. Undeclared dicts and unregistered types are checked when they are built.
"""

import ast
import difflib
import importlib
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import mmfsod.compat  # noqa: F401  # isort: skip
from mmdet import registry
from mmengine.optim import AmpOptimWrapper, DefaultOptimWrapperConstructor
from mmengine.registry import Registry

# A callable stands for its parameters, a mapping for its keys and their specs, and None for no constraint.
type KeySpec = Callable[..., Any] | Mapping[str, KeySpec] | None
type KeyPath = tuple[str | int, ...]


class Section(NamedTuple):
    """The registries of a top-level key's types, and the module that registers mmfsod's types in them."""

    registries: tuple[Registry, ...]
    location: str | None = None


class UnknownKey(NamedTuple):
    """The path of an unknown key from the config's root, and the valid keys beside it."""

    path: KeyPath
    valid_keys: list[str]


SECTIONS = {
    "model": Section((registry.MODELS, registry.TASK_UTILS), "mmfsod.models"),
    "train_pipeline": Section((registry.TRANSFORMS,), "mmfsod.data.transforms"),
    "optim_wrapper": Section(
        (registry.OPTIMIZERS, registry.OPTIM_WRAPPERS, registry.OPTIM_WRAPPER_CONSTRUCTORS),
        "mmfsod.engine.optim",
    ),
    "param_scheduler": Section((registry.PARAM_SCHEDULERS,)),
    "custom_hooks": Section((registry.HOOKS,), "mmfsod.engine.hooks"),
    "vis_backends": Section((registry.VISBACKENDS,)),
}
# By the name of a dict: the keys that mmengine and mmcv consume before they call the constructor.
BUILDER_KEYS = {
    "custom_hooks": ["priority"],
    "norm_cfg": ["requires_grad"],
    "param_scheduler": ["convert_to_iter_based", "epoch_length"],
}
PARAMWISE_KEYS = (
    "custom_keys", "bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult",
    "flat_decay_mult", "dcn_offset_lr_mult", "bypass_duplicate",
)  # fmt: skip
CLIP_GRAD_KEYS = ("type", "max_norm", "norm_type", "error_if_nonfinite", "foreach", "clip_value")


def find_component_class(section: str, type_name: Any) -> Any:
    """Return the class registered as `type_name` for the top-level key `section`, or None.

    Unlike `Registry.get`, it never imports `type_name`, which may come from an untrusted model file.
    """
    registries, location = SECTIONS[section]
    if location:
        importlib.import_module(location)
    scope, _, name = str(type_name).rpartition(".")
    for current in registries:
        while current is not None:
            if scope in ("", current.scope):
                current.import_from_location()
                if name in current.module_dict:
                    return current.module_dict[name]
            current = current.parent
    return None


def is_component_of(section: str, component: Any, base_class: type) -> bool:
    """Return whether `component` is a dict whose `type` is `base_class` or a subclass of it."""
    component_class = isinstance(component, dict) and find_component_class(section, component.get("type"))
    return isinstance(component_class, type) and issubclass(component_class, base_class)


def find_unknown_arguments(values: Mapping[str, Any]) -> Iterator[UnknownKey]:
    """Yield the unknown keys inside those of `SECTIONS` that `values` has, outer keys first."""
    for section, node in values.items():
        if section == "optim_wrapper" and isinstance(node, dict):
            yield from _find_unknown_keys(node, (section,), _get_optim_wrapper_keys(node))
        elif section in SECTIONS:
            yield from _find_unknown_keys(node, (section,), None)


def _find_unknown_keys(node: Any, path: KeyPath, spec: KeySpec) -> Iterator[UnknownKey]:
    if isinstance(node, list | tuple):
        for index, item in enumerate(node):
            yield from _find_unknown_keys(item, (*path, index), spec)
    if not isinstance(node, dict):
        return
    section, name = str(path[0]), next(key for key in reversed(path) if isinstance(key, str))
    if spec is not None:
        valid_keys = spec if isinstance(spec, Mapping) else get_parameter_keys(spec)
    elif "type" not in node:
        valid_keys = dict.fromkeys(node)
        for key in difflib.get_close_matches("type", node):
            if find_component_class(section, node[key]):
                yield UnknownKey((*path, key), ["type"])
    # Albumentations has other transforms under the names of MMDetection's.
    elif (component_class := find_component_class(section, node["type"])) and node["type"] != "Albu":
        parameter_keys = get_parameter_keys(component_class)
        valid_keys = dict.fromkeys(["type", "_scope_", *BUILDER_KEYS.get(name, ())])
        valid_keys |= dict.fromkeys(node) if parameter_keys is None else parameter_keys
    else:
        return
    if valid_keys is not None:
        yield from (UnknownKey((*path, key), list(valid_keys)) for key in node if key not in valid_keys)
        for key in filter(valid_keys.__contains__, node):
            yield from _find_unknown_keys(node[key], (*path, key), valid_keys[key])


@cache
def get_parameter_keys(target: Any) -> dict[str, KeySpec] | None:
    """Return the keyword arguments that a class or function accepts, with the specs that it declares.

    `**kwargs` is followed through the base classes. The result is None if it goes anywhere else.
    """
    classes = target.__mro__[:-1] if isinstance(target, type) else ()
    functions = [vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls)] if classes else [target]
    declared = {k: v for cls in reversed(classes) for k, v in vars(cls).get("argument_keys", {}).items()}
    names = []
    for function in functions:
        arguments = inspect.getfullargspec(inspect.unwrap(function))
        names += [*arguments.args[bool(classes) :], *arguments.kwonlyargs]
        if not arguments.varkw:
            break
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except OSError, TypeError, SyntaxError:
            return None
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        names += [
            ast.unparse(call.args[0]).strip("'")
            for call in calls
            if ast.unparse(call.func) == f"{arguments.varkw}.pop"
        ]
        base_calls = [call for call in calls if ast.unparse(call.func).endswith(".__init__")]
        if not any(keyword.arg is None for call in base_calls for keyword in call.keywords):
            if any(isinstance(node, ast.Name) and node.id == arguments.varkw for node in ast.walk(tree)):
                return None
            break  # The constructor discards its `**kwargs`.
    return {name: declared.get(name) for name in names}


def _get_optim_wrapper_keys(node: Mapping[str, Any]) -> KeySpec:
    """mmengine reads this dict itself, and splits it between the wrapper and the wrapper's constructor."""
    wrapper_class = find_component_class("optim_wrapper", node.get("type")) or AmpOptimWrapper
    constructor = find_component_class(
        "optim_wrapper", node.get("constructor", "DefaultOptimWrapperConstructor")
    )
    paramwise_keys: dict[str, KeySpec] | None = None
    if constructor is DefaultOptimWrapperConstructor or hasattr(constructor, "paramwise_keys"):
        paramwise_keys = dict.fromkeys([*PARAMWISE_KEYS, *getattr(constructor, "paramwise_keys", ())])
        match node:
            case {"optimizer": {"type": type_name}, "paramwise_cfg": {"custom_keys": dict(custom_keys)}}:
                optimizer_class = find_component_class("optim_wrapper", type_name)
                if group_keys := optimizer_class and get_parameter_keys(optimizer_class):
                    group_keys = group_keys | dict(lr_mult=None, decay_mult=None)
                paramwise_keys["custom_keys"] = dict.fromkeys(custom_keys, group_keys)
    return (get_parameter_keys(wrapper_class) or dict.fromkeys(node)) | {
        "type": None,
        "constructor": None,
        "paramwise_cfg": paramwise_keys,
        "clip_grad": dict.fromkeys(CLIP_GRAD_KEYS),
    }
