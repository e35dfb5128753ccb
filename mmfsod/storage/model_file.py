"""`model.safetensors`: a detector's weights, and its description as JSON metadata."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mmfsod.config.migration import drop_ignored_settings
from mmfsod.config.schema import drop_unknown_keys, validate_keys, validate_test_size
from mmfsod.config.values import TUPLES_KEY, apply_overrides, list_tuple_keys, restore_tuples
from mmfsod.data.value_ranges import ValueRanges
from mmfsod.errors import UserError
from mmfsod.files import WriteError, atomic_path
from mmfsod.models.backbones.base import Pretrained
from mmfsod.models.backbones.weights import (
    compute_tensor_checksum,
    list_hub_revisions,
    load_state_dict_strictly,
    read_weights,
)
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.storage.allowlist import validate_model_config
from mmfsod.storage.builder import build_detector
from mmfsod.storage.filenames import MODEL_FILE
from mmfsod.storage.model_integrity import compute_model_checksum, validate_model_integrity

FORMAT_VERSION = 1
METADATA_KEY, CHECKSUM_KEY = "mmfsod", "mmfsod_sha256"


@dataclass
class ModelInfo:
    """A model file's metadata. `model` and `test_size` are those sections of the config."""

    classes: list[str]
    model: dict[str, Any]
    test_size: dict[str, Any]
    provenance: dict[str, Any] = field(default_factory=dict)
    # The `name`, `sha256` and, if known, hub `revision` of a frozen backbone that the file leaves out.
    hub_backbone: dict[str, str] | None = None
    # PDC's offset statistics, measured when base training ended.
    offsets: dict[str, Any] | None = None
    # The score from which a detection is shown by default.
    score_thr: float = 0.5
    # [black, white] by sample type, for training images that were not 8-bit.
    value_ranges: ValueRanges = field(default_factory=dict)


def save_model(path: Path, tensors: Mapping[str, Tensor], info: ModelInfo) -> None:
    """Write a model file atomically. It omits the backbone's tensors if `info.hub_backbone` is set."""
    stored_tensors = {
        name: tensor.detach().cpu().contiguous()
        for name, tensor in tensors.items()
        if not (info.hub_backbone and name.startswith("backbone."))
    }
    fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(info)}
    fields[TUPLES_KEY] = list_tuple_keys(info.model)
    description = json.dumps(fields)
    metadata = {METADATA_KEY: description, CHECKSUM_KEY: compute_model_checksum(stored_tensors, description)}
    try:
        with atomic_path(path) as partial, partial.open("wb") as file:
            file.writelines(_serialize(stored_tensors, metadata))
    except WriteError as error:
        raise UserError(
            f"{error} Fix the error and run the command again; training takes --resume."
        ) from error


def _serialize(tensors: dict[str, Tensor], metadata: dict[str, str]) -> list[bytes | memoryview]:
    """Return the file in chunks. safetensors orders metadata at random, and equal models need equal bytes."""
    content = memoryview(save(tensors, metadata))
    header_size = int.from_bytes(content[:8], "little")
    header = json.loads(bytes(content[8 : 8 + header_size])) | {"__metadata__": metadata}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
    return [content[:8], text.encode().ljust(header_size), content[8 + header_size :]]


def find_model_file(path: str | Path) -> Path:
    """Return `path` if it is a file, or the model file in that run directory."""
    file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UserError(
            f"There is no model at {file}. Give a {MODEL_FILE}, or the directory of a finished run."
        )
    return file


def read_model_info(path: Path) -> ModelInfo:
    """Read and validate a model file's description, without its weights."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})[METADATA_KEY])
        version = description.pop("format_version")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has model format {version}, and this mmfsod reads {FORMAT_VERSION}. Upgrade it."
            )
        is_legacy = TUPLES_KEY not in description  # Version 0.1.0 wrote none.
        tuple_keys = set(description.pop(TUPLES_KEY, ()))
        info = ModelInfo(**description)
        _validate_fields(info)
    except (SafetensorError, KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{path} is cut off, or is not an mmfsod model ({error!r:.200}). Copy it again or, if it "
            "comes from another toolbox, convert it with `mmfsod convert`."
        ) from error
    validate_model_config([info.model, info.test_size], path)
    model = (
        drop_unknown_keys({"model": drop_ignored_settings(info.model)})["model"] if is_legacy else info.model
    )
    return dataclasses.replace(info, model=restore_tuples(model, tuple_keys))


def _validate_fields(info: ModelInfo) -> None:
    TypeAdapter(ModelInfo).validate_python(vars(info))
    if len(set(info.classes)) < len(info.classes):
        raise ValueError("classes")
    if not all(-math.inf < black < white < math.inf for black, white in info.value_ranges.values()):
        raise ValueError("value_ranges")
    if info.hub_backbone and (
        info.hub_backbone.keys() - {"revision"} != {"name", "sha256"}
        or not re.fullmatch("[0-9a-f]*", info.hub_backbone.get("revision", ""))
    ):
        raise ValueError("hub_backbone")


def load_model(path: str | Path, overrides: Mapping[str, Any] | None = None) -> tuple[FewShotRCNN, ModelInfo]:
    """Build a stored detector and load its weights.

    Args:
        path: A model file or its run directory.
        overrides: Values by dotted key, under `model` and `test_size`.

    Returns:
        The detector, on the CPU and in evaluation mode, and its description with `overrides` applied.
    """
    path = find_model_file(path)
    info = read_model_info(path)
    try:
        if overrides:
            stored = {"model": info.model, "test_size": info.test_size}
            settings = apply_overrides(stored, overrides)
            validate_keys(settings)
            info = dataclasses.replace(info, **settings)
        validate_test_size(info.test_size)
        model = build_detector(info.model, info.classes, path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    mismatch_message = f"The weights in {path} do not fit its model config."
    load_state_dict_strictly(model, load_stored_tensors(path, info, model), mismatch_message)
    return model.eval(), info


def load_stored_tensors(path: Path, info: ModelInfo, model: FewShotRCNN) -> dict[str, Tensor]:
    """Return the file's state dict. A backbone that it only references is loaded through `model`."""
    tensors = read_weights(path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    validate_model_integrity(path, tensors, metadata[METADATA_KEY], metadata.get(CHECKSUM_KEY))
    if info.hub_backbone:
        if not isinstance(model.backbone, Pretrained):
            raise UserError(f"{path} omits the weights of a backbone that this model does not have.")
        _load_hub_backbone(model.backbone, info.hub_backbone, path)
        tensors |= model.backbone.state_dict(prefix="backbone.")
    return tensors


def _load_hub_backbone(backbone: Pretrained, expected: dict[str, str], path: Path) -> None:
    """Load the weights that have the expected checksum: from `main`, or else from an earlier revision.

    `main` comes first because mirrors and offline caches often hold nothing else.
    """
    errors = []
    for revision in list_hub_revisions(backbone.pretrained, expected.get("revision")):
        try:
            backbone.load_pretrained(revision)
        except UserError as error:
            errors.append(error)
            continue
        if compute_tensor_checksum(backbone.state_dict()) == expected["sha256"]:
            return
        at_revision = f" at revision {expected['revision']}" if "revision" in expected else ""
        errors.append(
            UserError(
                f"{path} was trained over other backbone weights ({expected['name']}{at_revision}) than "
                f"those found as {backbone.pretrained}. Use the same recipe and weights, or train it again."
            )
        )
    raise errors[0]
