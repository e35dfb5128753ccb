"""Building the model that a run starts from."""

import copy
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from mmfsod.config.components import is_component_of
from mmfsod.config.schema import RunConfig
from mmfsod.config.values import ConfigValues, diff_configs
from mmfsod.data.benchmarks import Benchmark
from mmfsod.engine.transfer import transfer_base_weights
from mmfsod.errors import UserError
from mmfsod.models import ContrastiveHead, FewShotRCNN, PDCRoIHead
from mmfsod.models.backbones.base import Pretrained
from mmfsod.models.backbones.weights import compute_tensor_checksum
from mmfsod.storage.allowlist import MAX_UNSTORED_ELEMENTS, strip_initialization, validate_stored_config
from mmfsod.storage.builder import build_detector
from mmfsod.storage.model_file import ModelInfo, load_stored_tensors

# The backbone arguments that each stage chooses for itself.
TRAINING_KEYS = ("frozen_stages", "with_cp")
logger = logging.getLogger(__name__)


def initialize_model(
    cfg: RunConfig, classes: Sequence[str], base: ModelInfo | None
) -> tuple[FewShotRCNN, ModelInfo]:
    """Build a detector, and load its pretrained or base weights.

    Args:
        cfg: The run's config.
        classes: The class names, in label order.
        base: The description of the model at `cfg.base_model`, or None to start from pretrained weights.

    Returns:
        The detector, on the CPU, and the description for its model file.
    """
    info = ModelInfo(list(classes), copy.deepcopy(cfg.model), dict(cfg.test_size), score_thr=cfg.score_thr)
    base_path, base_names = Path(cfg.base_model or ""), set()
    if base:
        try:
            base_names = _inherit_base_settings(info, base, base_path)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"The model config here or in {base_path} lacks a module ({error}).") from error
    torch.manual_seed(cfg.train_seed)
    model = build_detector(info.model, classes, base_path if base else None, base_names)
    try:
        model.init_weights(load_pretrained=not base)
    except (OSError, RuntimeError, KeyError, TypeError, ValueError, AssertionError, UnpicklingError) as error:
        raise UserError(
            f"The model's weights cannot be initialized. Check its init_cfg: {error!r}"
        ) from error
    if info.offsets and getattr(model.roi_head, "needs_offset_statistics", False):
        model.roi_head.set_offset_statistics(info.offsets["mean"], info.offsets["std"])
        sampling = info.model["roi_head"]["sampling"] = info.model["roi_head"].get("sampling") or {}
        sampling.update(mean=sampling.get("mean") or info.offsets["mean"], std=info.offsets["std"])
    if base:
        base_classes = base.classes if cfg.inherit.classes else [None] * len(base.classes)
        # Contrastive heads are reinitialized (HTRPN appendix C).
        reset = [
            *cfg.inherit.reset,
            *_find_contrastive_heads(base.model),
            *_find_contrastive_heads(info.model),
        ]
        transfer_base_weights(
            model, load_stored_tensors(base_path, base, model), base_classes, reset, base_path
        )

    if "backbone" in model.frozen and isinstance(model.backbone, Pretrained):
        info.hub_backbone = base.hub_backbone if base else _describe_hub_backbone(model.backbone)
    if info.hub_backbone and model.backbone.loaded_revision:
        info.hub_backbone = info.hub_backbone | {"revision": model.backbone.loaded_revision}
    info.model = strip_initialization(info.model)
    try:
        validate_stored_config(info.model, info.test_size, Path(cfg.recipe))
    except UserError as error:
        logger.warning("Warning: mmfsod will refuse to open the model file of this run. %s", error)
    return model, info


def needs_offset_statistics(model_config: ConfigValues) -> bool:
    """Return whether the RoI head samples boxes from the base model's proposal offsets."""
    return is_component_of("model", model_config.get("roi_head"), PDCRoIHead)


def check_base_model(path: Path, base: ModelInfo, benchmark: Benchmark) -> None:
    """Raise `UserError` unless the base model at `path` has the benchmark's base classes and training set."""
    hint = "Train this split's base stage, and give its model."
    if leaked := [name for name in benchmark.novel_classes if name in base.classes]:
        raise UserError(f"The base model {path} was trained on the novel classes {', '.join(leaked)}. {hint}")
    if mismatched := sorted(set(base.classes) ^ set(benchmark.base_classes)):
        raise UserError(
            f"The base model {path} has other base classes: see {', '.join(mismatched[:5])}. {hint}"
        )
    trained_on = (base.provenance.get("protocol") or benchmark.protocol)["train"]
    if trained_on != benchmark.protocol["train"]:
        raise UserError(
            f"The base model {path} was trained on {trained_on}, but this run's protocol is "
            f"{benchmark.protocol['train']}. Give both stages the same --years and data settings."
        )


def _describe_hub_backbone(backbone: Pretrained) -> dict[str, str] | None:
    """Return the reference that replaces a frozen backbone's weights in the model file, if one can."""
    source, size = backbone.pretrained, sum(tensor.numel() for tensor in backbone.parameters())
    if source and not Path(source).exists() and size < MAX_UNSTORED_ELEMENTS / 2:
        return {"name": source, "sha256": compute_tensor_checksum(backbone.state_dict())}
    return None


def _find_contrastive_heads(node: Any, prefix: str = "") -> Iterator[str]:
    """Yield their dotted keys in a model config, which are also their module names."""
    if is_component_of("model", node, ContrastiveHead):
        yield prefix[:-1]
    elif isinstance(node, dict):
        for key, value in node.items():
            yield from _find_contrastive_heads(value, f"{prefix}{key}.")


def _inherit_base_settings(info: ModelInfo, base: ModelInfo, path: Path) -> set[str]:
    """Copy or check the settings that the base weights assume but their shapes do not show.

    Returns:
        The strings that were copied from the untrusted `base`.
    """
    user_names = set(_iterate_strings(info.model))
    info.model.update({key: base.model[key] for key in ("mean", "std") if key in base.model})
    if changes := diff_configs(_get_box_encoding(base.model), _get_box_encoding(info.model)):
        raise UserError(
            f"The base model {path} does not fit this recipe ({changes[0]}). Use the recipe's base stage."
        )
    backbone, base_backbone = info.model["backbone"], base.model["backbone"]
    if backbone["type"] == base_backbone["type"]:
        backbone = info.model["backbone"] = {
            key: value for key, value in base_backbone.items() if key not in TRAINING_KEYS
        } | backbone
        if "pretrained" in backbone:
            backbone["pretrained"] = base_backbone.get("pretrained")
    info.offsets = base.offsets
    return set(_iterate_strings(info.model)) - user_names


def _get_box_encoding(model_config: ConfigValues) -> ConfigValues:
    heads = model_config["roi_head"]["bbox_head"]
    return {
        "anchors": model_config["rpn_head"]["anchor_generator"] | {"strides": None},
        "box coder": heads.get("bbox_coder")
        if isinstance(heads, dict)
        else [h.get("bbox_coder") for h in heads],
    }


def _iterate_strings(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list | tuple):
        for child in node.items() if isinstance(node, dict) else node:
            yield from _iterate_strings(child)
