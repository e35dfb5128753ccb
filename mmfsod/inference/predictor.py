"""Running detectors on images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, get_dist_info
from torch import nn
from torch.utils.data import Dataset

from mmfsod.compat.distributed import get_local_device
from mmfsod.config.schema import FeatureCacheConfig, RoICacheConfig
from mmfsod.data.loader import build_dataloader
from mmfsod.data.records import Detections, Record
from mmfsod.data.training_set import Example, build_inference_example, read_record_image
from mmfsod.errors import UserError
from mmfsod.inference.prefetch import parallel_map
from mmfsod.models.caches.feature_cache import FeatureCache
from mmfsod.models.caches.roi_cache import RoICache
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.progress import track_progress
from mmfsod.storage.model_file import ModelInfo, load_model


def detect_image(model: FewShotRCNN, example: Example) -> Detections:
    """Return the detections of one image. There is no batch, so padding never affects the result."""
    return detect_with_models([model], example)[0]


@torch.inference_mode()
def detect_with_models(models: Sequence[FewShotRCNN], example: Example) -> list[Detections]:
    """Return each model's detections of one image. A backbone or neck that they share runs once."""
    images, samples = [example.image], [example.sample]
    outputs: dict[nn.Module, Any] = {}
    results = []
    for model in models:
        with model.autocast():
            if model.backbone not in outputs:
                outputs[model.backbone] = model.extract_backbone_maps(images, samples)
            if model.neck not in outputs:
                outputs[model.neck] = model.extract_neck_maps(outputs[model.backbone], images)
            instances = model.predict(images, samples, maps=outputs[model.neck])[0].pred_instances
        fields = instances.bboxes, instances.scores, instances.labels
        results.append(Detections(*(np.array(tensor.cpu().numpy()) for tensor in fields)))
    return results


class _TestImages(Dataset[Example]):
    def __init__(self, records: Sequence[Record], size: Mapping[str, Any]) -> None:
        self.records, self.size = records, size

    def __getitem__(self, index: int) -> Example:
        return build_inference_example(read_record_image(self.records[index]), self.size)


def detect_records(
    models: Sequence[FewShotRCNN],
    records: Sequence[Record],
    size: Mapping[str, Any],
    workers: int | None = None,
) -> list[list[Detections]]:
    """Run models on image files. Each image is read once, by one rank.

    Args:
        models: Detectors on the same device.
        records: The images.
        size: The arguments of `ResizeTo`.
        workers: The number of loader processes, or None for the device's default.

    Returns:
        On every rank, the detections by model and then by record.
    """
    rank, world_size = get_dist_info()
    batches = build_dataloader(
        _TestImages(records, size), [[index] for index in range(rank, len(records), world_size)], workers
    )
    local_results = parallel_map(
        lambda batch: detect_with_models(models, batch[0]),
        track_progress(batches, "Testing"),
        models[0].mean.device,
    )
    shards = all_gather_object(list(local_results))
    by_image = (shards[index % world_size][index // world_size] for index in range(len(records)))
    return [list(detections) for detections in zip(*by_image, strict=True)]


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the device "cpu", "cuda" or "cuda:N" or, for None, this process's GPU if there is one."""
    if name is None:
        return get_local_device()
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", *(["cuda", *gpu_names] if gpu_names else [])]
    if str(name) not in available:
        raise UserError(f"The device {str(name)!r} is not available. Choose from: {', '.join(available)}.")
    return get_local_device() if str(name) == "cuda" else torch.device(name)


def open_model(
    path: Path,
    precision: str = "auto",
    feature_cache: FeatureCacheConfig | None = None,
    overrides: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
) -> tuple[FewShotRCNN, ModelInfo]:
    """Load a model file onto a device.

    Args:
        path: A model file or its run directory.
        precision: "auto", "amp" or "float32".
        feature_cache: The cache to use if the model's backbone is frozen.
        overrides: Values by dotted key, under `model` and `test_size`.
        device: See `resolve_device`.

    Returns:
        The detector in evaluation mode, and its description.
    """
    device = resolve_device(device)
    model, info = load_model(path, overrides)
    move_model_to_device(
        model, precision, feature_cache if "backbone" in model.frozen else None, device=device
    )
    return model, info


def move_model_to_device(
    model: FewShotRCNN,
    precision: str = "auto",
    feature_cache: FeatureCacheConfig | None = None,
    roi_cache: RoICacheConfig | None = None,
    device: str | torch.device | None = None,
) -> None:
    """Move `model` to `device`, set its precision and attach the given caches."""
    model.move_to_device(resolve_device(device), precision)
    if feature_cache:
        model.cache_features(FeatureCache(max_gb=feature_cache.max_gb), feature_cache.mirror)
    if roi_cache and RoICache.supports_model(model):
        model.roi_cache = RoICache(roi_cache.max_gb)
