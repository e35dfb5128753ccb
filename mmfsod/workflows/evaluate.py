"""The `eval` workflow: scores a model on a user's data set."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from mmfsod.data.class_filter import filter_detections, filter_labels, resolve_classes
from mmfsod.data.formats import Dataset, make_unknown_class_error
from mmfsod.data.records import Detections, LabelSet, Record
from mmfsod.data.tiles import TileOption
from mmfsod.data.training_set import attach_value_ranges, read_record_image
from mmfsod.errors import UserError
from mmfsod.evaluation import evaluate
from mmfsod.evaluation.coco import choose_max_detections
from mmfsod.evaluation.coco_ids import assign_coco_ids
from mmfsod.evaluation.diagnosis import compute_proposal_recall, count_confusions
from mmfsod.evaluation.thresholds import compute_threshold_metrics
from mmfsod.inference.prefetch import prefetch_map
from mmfsod.inference.tiled import MAX_BATCH_BYTES, detect_arrays
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.progress import track_progress
from mmfsod.staging import stage_outputs
from mmfsod.storage.filenames import METRICS_FILE, PREDICTIONS_FILE, TEST_LABELS_FILE
from mmfsod.storage.model_file import ModelInfo
from mmfsod.storage.provenance import count_seen_images
from mmfsod.storage.results import write_scores, write_test_labels

logger = logging.getLogger(__name__)


def evaluate_model(
    model: FewShotRCNN,
    info: ModelInfo,
    dataset: Dataset,
    part: str | None = None,
    out: Path | None = None,
    *,
    tile: TileOption = "auto",
    classes: Collection[str] | None = None,
) -> dict[str, Any]:
    """Compute COCO AP, proposal recall, confusions, and precision and recall by threshold.

    Args:
        model: The detector.
        info: Its metadata.
        dataset: The ground truth.
        part: The name of the subset to score. Defaults to the data set's evaluation subset.
        out: The output directory, whose files are replaced atomically. If None, nothing is written.
        tile: See `detect_arrays`.
        classes: The names of the classes to score, or None for all.

    Returns:
        The content of metrics.json.
    """
    labels = dataset.get_subset(part) if part else dataset.get_evaluation_subset()
    subset_name = next(name for name, records in dataset.subsets.items() if records is labels.records)
    description = {"part": subset_name, "assumed_empty": dataset.count_assumed_empty(labels.records)}
    class_names = resolve_classes(classes, info.classes)
    if classes is not None:
        labels = filter_labels(labels, class_names)
    _validate_classes(labels, info, dataset.path)
    if out is None:
        return _compute_metrics(model, info, labels, class_names, tile)[0] | description
    with stage_outputs(out, [METRICS_FILE, PREDICTIONS_FILE, TEST_LABELS_FILE]) as staging_directory:
        metrics, detections = _compute_metrics(model, info, labels, class_names, tile)
        metrics |= description
        coco_ids = assign_coco_ids(labels, class_names, dataset.label_files)
        write_test_labels(staging_directory, labels, coco_ids)
        write_scores(staging_directory, labels.records, detections, metrics, coco_ids)
    return metrics


def _compute_metrics(
    model: FewShotRCNN, info: ModelInfo, labels: LabelSet, classes: Sequence[str], tile: TileOption
) -> tuple[dict[str, Any], Sequence[Detections]]:
    records = labels.records
    scaled_records = track_progress(attach_value_ranges(records, info.value_ranges), "Evaluating")
    results = detect_arrays(model, info, _read_images(scaled_records), tile=tile)
    all_detections, proposals, tile_sizes = zip(*results, strict=True)
    max_detections = choose_max_detections(records)
    detections = [
        _limit_detections(
            filter_detections(image_detections, info.classes, classes), max_detections, info.score_thr
        )
        for image_detections in all_detections
    ]

    metrics = evaluate(labels, detections, classes, "coco", max_detections=max_detections)
    recall = compute_proposal_recall(records, proposals)
    for name, values in metrics["per_class"].items():
        values["proposal_recall"] = recall.get(name)
    metrics.update(
        score_thr=info.score_thr,
        confusions=count_confusions(records, detections, classes, info.score_thr),
        **compute_threshold_metrics(records, detections, classes, info.score_thr),
        max_detections=max_detections,
        tiling=dict(Counter(str(size or "off") for size in tile_sizes)),
        images=len(records),
        trained_on=count_seen_images(info, records),
    )
    if metrics["trained_on"]:
        logger.warning(
            f"Warning: the model was trained on {metrics['trained_on']} of these {len(records)} images, so "
            "the scores are too high. Evaluate on images that it has not seen."
        )
    return metrics, detections


def _validate_classes(labels: LabelSet, info: ModelInfo, source: Path) -> None:
    gt_classes = {box.label for record in labels.records for box in record.boxes}
    unknown = sorted(gt_classes.difference(info.classes))
    if not gt_classes:
        raise UserError(f"These images of {source} hold no box to score against. Choose another --part.")
    if gt_classes.isdisjoint(info.classes):
        error = make_unknown_class_error(unknown[0], info.classes)
        raise UserError(f"{source}: {error} Rename the labels to match the model.")
    if unknown:
        logger.warning(
            f"Warning: the model does not know {', '.join(unknown)}, which will not be scored. "
            f"Its classes are: {', '.join(info.classes)}."
        )


def _read_images(records: Iterable[Record]) -> Iterator[np.ndarray]:
    """Decode ahead in threads, except for large images, of which only one is in memory at a time."""
    for is_large, group in groupby(
        records, lambda record: 3 * record.width * record.height > MAX_BATCH_BYTES
    ):
        yield from (map if is_large else prefetch_map)(read_record_image, group)


def _limit_detections(detections: Detections, max_detections: int, score_thr: float) -> Detections:
    """Keep what is scored: each class's best `max_detections`, and all detections from `score_thr` up."""
    keep = detections.scores >= score_thr
    for label in np.unique(detections.labels):
        keep[np.flatnonzero(detections.labels == label)[:max_detections]] = True
    return Detections(*(field[keep] for field in detections))
