"""The measurements of `mmfsod.models.calibration`, on a `LabelSet` without augmentation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine.dist import get_dist_info

from mmfsod.config.schema import OffsetsConfig
from mmfsod.data.loader import build_dataloader
from mmfsod.data.records import LabelSet
from mmfsod.data.training_set import SampleIndex, TrainingSet
from mmfsod.models import FewShotRCNN, calibration
from mmfsod.progress import track_progress

MAX_BANK_IMAGES = 5000


def fit_prototypes(
    model: FewShotRCNN, labels: LabelSet, size: Mapping[str, Any], workers: int | None = None
) -> None:
    """Set the scorer's prototypes from the ground-truth boxes of `labels`, with images resized to `size`."""
    calibration.update_prototypes(model, _iterate_unaugmented(labels, size, "Prototypes", workers))


def measure_offsets(
    model: FewShotRCNN,
    labels: LabelSet,
    size: Mapping[str, Any],
    cfg: OffsetsConfig,
    workers: int | None = None,
) -> dict[str, Any] | None:
    """Return PDC's Eq. 2 over the test-time proposals that match a ground-truth box, or None if none does."""
    batches = _iterate_unaugmented(_subsample_evenly(labels, cfg.images), size, "Proposal offsets", workers)
    return calibration.measure_offset_statistics(model, batches, cfg.min_iou)


def fill_object_bank(
    model: FewShotRCNN, labels: LabelSet, size: Mapping[str, Any], workers: int | None = None
) -> None:
    """Fill the scorer's bank with the features of likely objects that have no ground-truth box."""
    labels = _subsample_evenly(labels, MAX_BANK_IMAGES)
    calibration.update_object_bank(
        model, _iterate_unaugmented(labels, size, "Unlabeled objects", workers, True)
    )


def _iterate_unaugmented(
    labels: LabelSet,
    size: Mapping[str, Any],
    description: str,
    workers: int | None,
    use_difficult: bool = False,
) -> calibration.Batches:
    """Yield this rank's shard of the images, preprocessed as for inference."""
    dataset = TrainingSet(labels, [dict(type="ResizeTo", **size)], use_difficult)
    rank, world_size = get_dist_info()
    batches = [[SampleIndex(record, seed=0)] for record in range(rank, len(dataset), world_size)]
    for (example,) in track_progress(build_dataloader(dataset, batches, workers), description):
        yield [example.image], [example.sample]


def _subsample_evenly(labels: LabelSet, max_count: int) -> LabelSet:
    indices = np.unique(np.linspace(0, len(labels.records) - 1, max_count).astype(int))
    return LabelSet(labels.classes, [labels.records[index] for index in indices])
