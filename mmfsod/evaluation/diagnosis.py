"""Proposal recall and class confusions, which separate localization errors from classification errors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np

from mmfsod.data.records import Detections, Record, boxes_to_xyxy
from mmfsod.evaluation.matching import MIN_IOU, match_crowds, pairwise_iou

MAX_CONFUSIONS_SHOWN = 10


def compute_proposal_recall(records: Sequence[Record], proposals: Sequence[np.ndarray]) -> dict[str, float]:
    """Compute the recall of proposals at IoU 0.5.

    Args:
        records: The images and their ground truth.
        proposals: An (N, 4) array of xyxy boxes for each record.

    Returns:
        The recall in percent, by class name.
    """
    recalled: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for record, image_proposals in zip(records, proposals, strict=True):
        # In chunks, because a tiled image can have thousands of boxes and 100,000 proposals.
        for boxes in batched((box for box in record.boxes if box.is_target), 64, strict=False):
            iou = pairwise_iou(boxes_to_xyxy(boxes), image_proposals)
            total.update(box.label for box in boxes)
            recalled.update(box.label for box, row in zip(boxes, iou, strict=True) if (row >= MIN_IOU).any())
    return {name: 100 * recalled[name] / count for name, count in total.items()}


def count_confusions(
    records: Sequence[Record], detections: Sequence[Detections], classes: Sequence[str], score_thr: float
) -> list[dict[str, Any]]:
    """Count the pairs of ground-truth class and predicted class.

    In order of score, each detection matches the unmatched box with the highest IoU, preferring its class.
    Difficult boxes, crowd boxes and missed boxes of classes outside `classes` are not counted.

    Args:
        records: The images and their ground truth.
        detections: For each record, in order of descending score.
        classes: The model's class names.
        score_thr: Detections with a lower score are skipped.

    Returns:
        Entries {"labelled", "predicted", "count"} by descending count. A class of None is background.
    """
    pairs: Counter[tuple[str | None, str | None]] = Counter()
    for record, predicted in zip(records, detections, strict=True):
        names = np.array([box.label for box in record.boxes], object)
        is_evaluated = np.array([box.is_target for box in record.boxes], bool)
        is_unmatched = is_evaluated.copy()
        iou = pairwise_iou(predicted.boxes, boxes_to_xyxy(record.boxes))
        in_crowd = match_crowds(record, predicted, classes) >= 0
        for index in np.flatnonzero(predicted.scores >= score_thr):
            name, overlaps = classes[predicted.labels[index]], iou[index] >= MIN_IOU
            if (overlaps & is_unmatched).any():
                gt_index = np.argmax((overlaps & is_unmatched) * (iou[index] + (names == name)))
                is_unmatched[gt_index] = False
                pairs[names[gt_index], name] += 1
            elif not (in_crowd[index] or (overlaps & ~is_evaluated).any()):
                pairs[None, name] += 1
        pairs.update((name, None) for name in names[is_unmatched] if name in classes)
    return [{"labelled": a, "predicted": b, "count": count} for (a, b), count in pairs.most_common()]


def format_diagnosis(metrics: Mapping[str, Any]) -> str:
    """Format the proposal recall and the confusions in `metrics` as a table for the terminal."""
    counts = Counter({(row["labelled"], row["predicted"]): row["count"] for row in metrics["confusions"]})
    width = max(map(len, metrics["per_class"]))
    lines = [
        f"Proposal recall at IoU {MIN_IOU}, and counts at the model's threshold of {metrics['score_thr']:g}",
        f"{'':{width}} {'recall':>6} {'found':>6} {'missed':>6} {'false':>6}",
    ]
    for name, values in metrics["per_class"].items():
        recall = "-" if values["proposal_recall"] is None else f"{values['proposal_recall']:.1f}"
        row = recall, counts[name, name], counts[name, None], counts[None, name]
        lines.append(f"{name:{width}}" + "".join(f" {value:>6}" for value in row))
    confusions = [f"  {a} predicted as {b}: {n}" for (a, b), n in counts.items() if a and b and a != b]
    lines.append("Confusions:" if confusions else "No class was confused.")
    return "\n".join(lines + confusions[:MAX_CONFUSIONS_SHOWN])
