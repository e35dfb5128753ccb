"""PASCAL VOC's matching of detections to ground truth, precision-recall curves and AP.

Box widths are continuous and already equal VOC's inclusive `xmax - xmin + 1`, so no pixel is added.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmfsod.data.records import Detections, Record, boxes_to_xyxy

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1
MIN_IOU = 0.5
# Not linspace: these equal the reference code's levels, including rounding errors (0.30000000000000004).
RECALL_LEVELS = np.arange(0.0, 1.1, 0.1)


class Matches(NamedTuple):
    """One entry for each detection of an image, in the order given."""

    outcomes: np.ndarray  # True positive, false positive, or `IGNORED` on a difficult or crowd box.
    box_indices: np.ndarray  # Into `record.boxes`, or -1. A false positive with a box is a duplicate.


class Curve(NamedTuple):
    """A class's precision and recall after each non-ignored detection, in order of descending score."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) IoU of (N, 4) and (M, 4) xyxy boxes. The IoU of two empty boxes is 0."""
    intersections, first_areas, second_areas = _compute_areas(first, second)
    return intersections / np.maximum(first_areas + second_areas - intersections, np.finfo(np.float64).tiny)


def _compute_areas(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (N, M) intersections, the (N, 1) areas of `first` and the (1, M) areas of `second`."""
    a, b = first.astype(np.float64).T[:, :, None], second.astype(np.float64).T[:, None, :]
    width = np.maximum(np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]), 0)
    height = np.maximum(np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]), 0)
    return width * height, (a[2] - a[0]) * (a[3] - a[1]), (b[2] - b[0]) * (b[3] - b[1])


def match_crowds(record: Record, detections: Detections, classes: Sequence[str]) -> np.ndarray:
    """Match detections to crowd boxes by COCO's rule: at least half of the area inside one of the same class.

    Returns:
        For each detection, an index into `record.boxes`, or -1.
    """
    box_indices = np.full(len(detections.scores), -1)
    for index, box in enumerate(record.boxes):
        if box.crowd and box.label in classes:
            intersections, areas, _ = _compute_areas(detections.boxes, boxes_to_xyxy([box]))
            is_inside = ((intersections > 0) & (intersections >= MIN_IOU * areas))[:, 0]
            box_indices[is_inside & (detections.labels == classes.index(box.label))] = index
    return box_indices


def match_image(record: Record, detections: Detections, classes: Sequence[str]) -> Matches:
    """Match one image's detections to its ground truth by VOC's rule.

    Each detection is assigned the non-crowd box of its class with the highest IoU above `MIN_IOU`. The
    highest-scoring detection of a box is the true positive. A false positive inside a crowd box is ignored.

    Args:
        record: The image and its ground truth.
        detections: Its detections, in any order.
        classes: The class names that `detections.labels` index.
    """
    outcomes = np.full(len(detections.scores), FALSE_POSITIVE, np.int8)
    if not (record.boxes and len(detections.scores)):
        return Matches(outcomes, np.full(len(outcomes), -1))
    labels = np.array([classes.index(box.label) if box.label in classes else -1 for box in record.boxes])
    ignored = np.array([not box.is_target for box in record.boxes])
    iou = pairwise_iou(detections.boxes, boxes_to_xyxy(record.boxes))
    iou *= (detections.labels[:, None] == labels) & np.array([not box.crowd for box in record.boxes])
    box_indices = np.where(iou.max(axis=1) > MIN_IOU, iou.argmax(axis=1), -1)

    order = np.argsort(-detections.scores, kind="stable")
    assigned = order[box_indices[order] >= 0]
    _, first_indices = np.unique(box_indices[assigned], return_index=True)
    outcomes[assigned[first_indices]] = TRUE_POSITIVE
    outcomes[assigned[ignored[box_indices[assigned]]]] = IGNORED
    crowd_indices = match_crowds(record, detections, classes)
    in_crowd = (outcomes == FALSE_POSITIVE) & (crowd_indices >= 0)
    outcomes[in_crowd], box_indices[in_crowd] = IGNORED, crowd_indices[in_crowd]
    return Matches(outcomes, box_indices)


def compute_precision_recall_curves(
    records: Sequence[Record], detections: Sequence[Detections], classes: Sequence[str]
) -> dict[str, Curve]:
    """Return a curve for each class with ground truth. Equal scores keep the order of `records`."""
    gt_counts = Counter(b.label for r in records for b in r.boxes if b.is_target)
    pairs = zip(records, detections, strict=True)
    outcomes = np.concatenate([match_image(*pair, classes).outcomes for pair in pairs])
    scores = np.concatenate([item.scores for item in detections])
    labels = np.concatenate([item.labels for item in detections])

    curves = {}
    for index, name in enumerate(classes):
        if gt_counts[name]:
            indices = np.flatnonzero((labels == index) & (outcomes != IGNORED))
            indices = indices[np.argsort(-scores[indices], kind="stable")]
            true_positives = np.cumsum(outcomes[indices] == TRUE_POSITIVE)
            precision = true_positives / np.arange(1, len(true_positives) + 1)
            curves[name] = Curve(scores[indices], precision, true_positives / gt_counts[name])
    return curves


def compute_eleven_point_ap(curve: Curve) -> float:
    """Return VOC 2007's AP, from 0 to 1: the mean interpolated precision at 11 recall levels."""
    return float(np.mean([curve.precision[curve.recall >= level].max(initial=0) for level in RECALL_LEVELS]))
