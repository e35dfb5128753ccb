"""Classify detections and ground-truth boxes by error type, with VOC matching at IoU 0.5."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmfsod.data.records import Box, Detections, Record, boxes_to_xyxy
from mmfsod.evaluation import matching
from mmfsod.evaluation.matching import IGNORED, MIN_IOU, TRUE_POSITIVE, match_image, pairwise_iou

CORRECT, LOCALIZATION, CONFUSION, BACKGROUND = "correct", "localisation", "confusion", "background"
MISSED_PROPOSAL, LOW_SCORE = "missed proposal", "low score"
MIN_OVERLAP_IOU = 0.1


class DetectionOutcome(NamedTuple):
    """A detection's error type and the ground-truth box it overlaps most (None below `MIN_OVERLAP_IOU`)."""

    record: Record
    box: Box
    score: float
    error_type: str
    closest: Box | None
    iou: float


class GroundTruthOutcome(NamedTuple):
    """A ground-truth box and the reason that it was missed, or `CORRECT`."""

    record: Record
    box: Box
    error_type: str


def compute_max_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the (N,) maximum IoU of (N, 4) `boxes` with (M, 4) `others`; 0 if M is 0."""
    return pairwise_iou(boxes, others).max(axis=1, initial=0)


def select_top_detections(
    records: Sequence[Record], detections: Sequence[Detections], classes: Sequence[str]
) -> list[Detections]:
    """Keep each class's N top-scoring detections, where N is its ground-truth count.

    At that rank precision equals recall. Unlike a score threshold, this does not depend on score calibration.

    Returns:
        The remaining detections of each record.
    """
    gt_counts = Counter(box.label for record in records for box in record.boxes if box.is_target)
    min_scores = np.full(len(classes), np.inf)
    for name, curve in matching.compute_precision_recall_curves(records, detections, classes).items():
        min_scores[classes.index(name)] = curve.scores[: gt_counts[name]].min(initial=np.inf)
    masks = [image.scores >= min_scores[image.labels] for image in detections]
    return [Detections(*(field[k] for field in image)) for image, k in zip(detections, masks, strict=True)]


def classify_detections(
    record: Record, detections: Detections, classes: Sequence[str]
) -> list[DetectionOutcome]:
    """Classify one image's detections, except those of difficult objects. Duplicates are `LOCALIZATION`."""
    matches = match_image(record, detections, classes)
    overlaps = pairwise_iou(detections.boxes, boxes_to_xyxy(record.boxes))
    outcomes = []
    for row in np.flatnonzero(matches.outcomes != IGNORED):
        box = Box(classes[detections.labels[row]], *detections.boxes[row].tolist())
        closest, iou, error_type = None, 0.0, BACKGROUND
        if overlaps[row].max(initial=0) >= MIN_OVERLAP_IOU:
            is_matched = matches.outcomes[row] == TRUE_POSITIVE
            index = matches.box_indices[row] if is_matched else overlaps[row].argmax()
            closest, iou = record.boxes[index], float(overlaps[row, index])
            error_type = CORRECT if is_matched else LOCALIZATION if closest.label == box.label else CONFUSION
        outcomes.append(
            DetectionOutcome(record, box, float(detections.scores[row]), error_type, closest, iou)
        )
    return outcomes


def find_matched_indices(record: Record, detections: Detections, classes: Sequence[str]) -> set[int]:
    """Return the indices in `record.boxes` of the boxes that a true positive matches."""
    matches = match_image(record, detections, classes)
    return set(matches.box_indices[matches.outcomes == TRUE_POSITIVE].tolist())


def classify_gt_boxes(
    record: Record, detections: Detections, classes: Sequence[str], proposals: np.ndarray | None
) -> list[GroundTruthOutcome]:
    """Classify each ground-truth box by the first stage of the detector that missed it.

    Args:
        record: The image and its ground truth.
        detections: The image's detections.
        classes: The class names that `detections.labels` index.
        proposals: (P, 4) proposals. If None, no box is classified as `MISSED_PROPOSAL`.

    Returns:
        One outcome per evaluated box whose class is in `classes`.
    """
    matched, outcomes = find_matched_indices(record, detections, classes), []
    for index, box in enumerate(record.boxes):
        if not box.is_target or box.label not in classes:
            continue
        gt_box, same_class = boxes_to_xyxy([box]), detections.labels == classes.index(box.label)
        if index in matched:
            error_type = CORRECT
        elif proposals is not None and compute_max_iou(gt_box, proposals)[0] <= MIN_IOU:
            error_type = MISSED_PROPOSAL
        elif compute_max_iou(gt_box, detections.boxes[~same_class])[0] > MIN_IOU:
            error_type = CONFUSION
        elif compute_max_iou(gt_box, detections.boxes[same_class])[0] >= MIN_OVERLAP_IOU:
            error_type = LOCALIZATION
        else:
            error_type = LOW_SCORE
        outcomes.append(GroundTruthOutcome(record, box, error_type))
    return outcomes


def bin_by_iou(outcomes: Sequence[DetectionOutcome], edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each IoU bin's detection count and fraction with the correct class (NaN for an empty bin)."""
    counts = np.histogram([outcome.iou for outcome in outcomes], edges)[0]
    correct = np.histogram([outcome.iou for outcome in outcomes if outcome.error_type != CONFUSION], edges)[0]
    return counts, correct / np.where(counts, counts, np.nan)
