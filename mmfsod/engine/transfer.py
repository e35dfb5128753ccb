"""Copying a base model's weights for fine-tuning. Classes are matched by name."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from mmdet.models.roi_heads import BBoxHead
from torch import Tensor

from mmfsod.errors import UserError
from mmfsod.models import FewShotRCNN
from mmfsod.models.roi_heads.prototype.prototypes import ClassPrototypes
from mmfsod.storage.allowlist import BUILTIN_PREFIXES

logger = logging.getLogger(__name__)


def transfer_base_weights(
    model: FewShotRCNN,
    base: Mapping[str, Tensor],
    base_classes: Sequence[str | None],
    reset: Sequence[str],
    source: Path,
) -> None:
    """Copy a base model's tensors into `model`. The rows of new classes keep their initial values.

    So do the layers that a plug-in head adds. Any other missing, extra or misshapen tensor is an error.

    Args:
        model: The detector to fine-tune.
        base: The base model's state dict.
        base_classes: Its class names. A class whose name is None is not copied.
        reset: The names of the modules and tensors that are not copied.
        source: The base model's file, for error messages.
    """
    state = model.state_dict()
    added = [name for name in _find_plugin_layers(model, base) if not _is_under(name, reset)]
    if added := [name for name in added if any(_is_under(key, [name]) for key in state)]:
        logger.info("The base model has no %s, which starts from its initial weights.", ", ".join(added))
    names = {name for name in state.keys() | base.keys() if not _is_under(name, [*reset, *added])}
    # A cosine classifier has no use for the bias of a linear one.
    if unmatched := [
        name for name in state.keys() ^ base.keys() if name in names and ".fc_cls.bias" not in name
    ]:
        name = min(unmatched)
        raise _make_mismatch_error(source, name, f"only one of the two has {name}")
    base_labels = [index for index, name in enumerate(base_classes) if name in model.classes]
    labels = [model.classes.index(base_classes[index]) for index in base_labels]
    for name in sorted(names & state.keys() & base.keys()):
        target, tensor = state[name], base[name].to(state[name])
        width = _count_rows_per_class(model, name)
        # The rows after those of the classes, such as the background's, are always copied.
        tail = len(target) - width * len(model.classes) if width else 0
        if tensor.shape != ((width * len(base_classes) + tail, *target.shape[1:]) if width else target.shape):
            reason = f"its {name} is {list(tensor.shape)}, against {list(target.shape)} here"
            raise _make_mismatch_error(source, name, reason)
        if not width:
            target.copy_(tensor)
            continue
        base_rows, rows = (
            [*(width * label + row for label in indices for row in range(width)), *range(-tail, 0)]
            for indices in (base_labels, labels)
        )
        target[rows] = tensor[base_rows]


def _is_under(name: str, prefixes: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def _find_plugin_layers(model: FewShotRCNN, base: Collection[str]) -> list[str]:
    """Return the submodules and tensors of plug-in classes in the heads that `base` lacks entirely."""
    names = []
    for prefix, module in model.named_modules():
        if _is_under(prefix, ["backbone", "neck"]) or type(module).__module__.startswith(BUILTIN_PREFIXES):
            continue
        children = (
            f"{prefix}.{name}".lstrip(".")
            for name in (*module._modules, *module._parameters, *module._buffers)
        )
        names += [child for child in children if not any(_is_under(name, [child]) for name in base)]
    return names


def _count_rows_per_class(model: FewShotRCNN, name: str) -> int:
    """Return the number of rows that each class has in the tensor `name`, or 0 if it is class-agnostic."""
    layer_name, _, tensor_name = name.rpartition(".")
    if isinstance(model.get_submodule(layer_name), ClassPrototypes):
        return int(tensor_name in ("class_means", "class_counts"))
    head_name, _, layer = layer_name.rpartition(".")
    if not isinstance(head := model.get_submodule(head_name), BBoxHead):
        return 0
    if layer == "fc_reg":
        return 0 if head.reg_class_agnostic else head.bbox_coder.encode_size
    return int(layer == "fc_cls" or tensor_name == "cum_samples")  # SeesawLoss counts samples per class.


def _make_mismatch_error(source: Path, name: str, reason: str) -> UserError:
    return UserError(
        f"The base model {source} does not fit this recipe: {reason}. Use the recipe's base stage or, if the "
        f"difference is intended, add {name.rpartition('.')[0] or name!r} to inherit.reset."
    )
