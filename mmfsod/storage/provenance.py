"""A model's pretraining, and the checksums of its training images for leak detection and resuming."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from mmfsod import __version__
from mmfsod.config.pretrained_settings import get_pretrained_source
from mmfsod.config.schema import RunConfig
from mmfsod.data.benchmarks import Benchmark
from mmfsod.data.records import LabelSet, Record
from mmfsod.data.statistics import compute_label_statistics
from mmfsod.files import compute_file_checksum
from mmfsod.storage.model_file import ModelInfo

RESNET_DEPTHS = (18, 34, 50, 101, 152)
DESCRIPTIONS = {
    **{
        f"timm/resnet{depth}.{tag}_in1k": f"ImageNet ResNet-{depth} ({source}, not the papers' Caffe ones)"
        for depth in RESNET_DEPTHS
        for tag, source in {"tv": "torchvision's weights, tv_in1k", "a1": "timm's A1 weights"}.items()
    },
    "timm/vit_small_patch16_224.dino": "DINO ViT-S and no pretrained decoder, not the papers' MAE",
    "facebook/vit-mae-base": "MAE ViT-B (facebook/vit-mae-base, probably not the file that imTED used)",
    "timm/vit_small_patch14_dinov2.lvd142m": "DINOv2-S (LVD-142M, no labels)",
    "timm/vit_base_patch14_dinov2.lvd142m": "DINOv2-B (LVD-142M, no labels)",
}

STATISTICS_KEY = "label_statistics"

IMAGE_CHECKSUMS_KEY = "image_checksums"
MAX_HASHED_BYTES = 1 << 31


def build_provenance(
    cfg: RunConfig, source: Benchmark | LabelSet, labels: LabelSet, base: ModelInfo | None
) -> dict[str, Any]:
    """Return the record of how a model was trained. It has no local path, because model files are shared.

    Args:
        cfg: The run's config.
        source: The benchmark, or the labels of `fit`.
        labels: The boxes that the run trained on.
        base: The base model's description, or None for a base stage.
    """
    provenance = {
        "mmfsod": __version__,
        "torch": str(torch.__version__),
        **dict(recipe=cfg.recipe, stage=cfg.stage, train_seed=cfg.train_seed),
        "pretraining": describe_pretraining(get_pretrained_source(cfg.model["backbone"]), cfg.pretraining),
        "steps": cfg.schedule.steps,
        "images": len(labels.records),
        "boxes": sum(len(record.boxes) for record in labels.records),
    }
    if isinstance(source, Benchmark):
        provenance.update(protocol=source.protocol, split=cfg.split, novel=list(source.novel_classes))
        if base:
            provenance.update(shots=cfg.shots.k, shot_seed=cfg.shots.seed)
    if base:
        provenance.update(base=base.provenance, pretraining=base.provenance.get("pretraining"))
    if isinstance(source, LabelSet):
        provenance |= {
            IMAGE_CHECKSUMS_KEY: list_image_checksums(labels.records),
            STATISTICS_KEY: compute_label_statistics(labels),
            "tile_size": cfg.tile_size,
        }
    return provenance


def get_first_provenance(info: ModelInfo) -> dict[str, Any]:
    """Return the provenance of the model before any classes were added, which decides how images are read."""
    provenance = info.provenance
    for _ in info.model.get("previous_class_counts", ()):
        provenance = provenance.get("base", {})
    return provenance


def list_image_checksums(records: Sequence[Record]) -> list[str]:
    """Return the value of `provenance[KEY]` for a model trained on `records`."""
    return sorted(set(map(_hash_image, records)))


def compute_images_checksum(records: Sequence[Record]) -> str:
    """Return one checksum of all image files.

    Beyond `MAX_HASHED_BYTES` in total, it covers each file's size and an equal number of its leading bytes.
    """
    sizes = {path: path.stat().st_size for path in dict.fromkeys(record.path for record in records)}
    byte_limit = -1 if sum(sizes.values()) <= MAX_HASHED_BYTES else MAX_HASHED_BYTES // len(sizes)

    def hash_file(path: Path) -> bytes:
        # `hashlib.file_digest` cannot stop at `byte_limit`.
        with path.open("rb") as file:
            return hashlib.sha256(b"%d " % sizes[path] + file.read(byte_limit)).digest()

    with ThreadPoolExecutor(4) as pool:
        return hashlib.sha256(b"".join(pool.map(hash_file, sizes, buffersize=64))).hexdigest()


def count_seen_images(info: ModelInfo, records: Sequence[Record]) -> int:
    """Return how many of `records` the model, or any of its base models, was trained on."""
    seen, provenance = set(), info.provenance
    while provenance:
        seen.update(provenance.get(IMAGE_CHECKSUMS_KEY, ()))
        provenance = provenance.get("base", {})
    return sum(_hash_image(record) in seen for record in records) if seen else 0


def _hash_image(record: Record) -> str:
    return compute_file_checksum(record.path)[:12]


def describe_pretraining(weights: str | None, remark: str | None) -> str:
    """Describe a model's starting weights.

    Args:
        weights: The backbone's `pretrained`: a hub name, a path, or None for random weights.
        remark: The config's `pretraining`. Clauses that describe known weights are dropped, because they
            would contradict `weights` once that is overridden.

    Returns:
        The description, followed by the remark.
    """
    if weights is None:
        description = "none"
    elif Path(weights).exists():
        description = f"the weights in {Path(weights).name}, given by path"
    else:
        description = DESCRIPTIONS.get(weights, f"the weights of {weights}")
    redundant = {"", "none", *DESCRIPTIONS.values()}
    clauses = (clause for clause in (remark or "").split("; ") if clause not in redundant)
    return "; ".join([description, *clauses])
