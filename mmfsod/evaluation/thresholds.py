"""Precision, recall and F1 as functions of the score threshold, over the boxes of all classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmfsod.data.records import Detections, Record
from mmfsod.evaluation.matching import IGNORED, MIN_IOU, TRUE_POSITIVE, match_image

THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def compute_threshold_metrics(
    records: Sequence[Record], detections: Sequence[Detections], classes: Sequence[str], score_thr: float
) -> dict[str, Any]:
    """Compute precision, recall and F1 in percent at IoU 0.5.

    Args:
        records: The images and their ground truth. Boxes of classes outside `classes` are not counted.
        detections: One entry for each record.
        classes: The model's class names.
        score_thr: The model's threshold, which is listed besides `THRESHOLDS`.

    Returns:
        `by_threshold`, a list of {"score_thr", "precision", "recall", "F1"}, and `best_threshold`, such an
        entry for the multiple of 0.01 with the highest F1. Precision is None where nothing is detected.
    """
    pairs = zip(records, detections, strict=True)
    outcomes = np.concatenate([match_image(*pair, classes).outcomes for pair in pairs])
    scores = np.concatenate([image_detections.scores for image_detections in detections])
    gt_count = sum(box.is_target and box.label in classes for record in records for box in record.boxes)

    def compute_row(threshold: float) -> dict[str, Any]:
        selected = outcomes[(scores >= threshold) & (outcomes != IGNORED)]
        percent_hits = 100 * int((selected == TRUE_POSITIVE).sum())
        return {
            "score_thr": threshold,
            "precision": percent_hits / len(selected) if len(selected) else None,
            "recall": percent_hits / max(gt_count, 1),
            "F1": 2 * percent_hits / max(gt_count + len(selected), 1),
        }

    candidates = [compute_row(percent / 100) for percent in range(1, 100)]
    return {
        "by_threshold": [compute_row(threshold) for threshold in sorted({*THRESHOLDS, score_thr})],
        "best_threshold": max(candidates, key=lambda row: (row["F1"], -abs(row["score_thr"] - score_thr))),
    }


def format_threshold_metrics(metrics: Mapping[str, Any]) -> str:
    """Format `by_threshold` and `best_threshold` of `metrics` as a table for the terminal."""
    lines = [f"All classes at IoU {MIN_IOU}", "threshold precision recall     F1"]
    for row in metrics["by_threshold"]:
        precision = "-" if row["precision"] is None else f"{row['precision']:.1f}"
        note = "  (the model's)" if row["score_thr"] == metrics["score_thr"] else ""
        lines.append(f"{row['score_thr']:9g} {precision:>9} {row['recall']:6.1f} {row['F1']:6.1f}{note}")
    best = metrics["best_threshold"]
    return "\n".join([*lines, f"Best F1: {best['F1']:.1f}, with predict --score-thr {best['score_thr']:g}"])
