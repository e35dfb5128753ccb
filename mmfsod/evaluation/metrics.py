"""Per-class AP, and its means over all, novel and base classes."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from mmfsod.data.records import Detections, LabelSet
from mmfsod.errors import UserError
from mmfsod.evaluation.coco import MAX_DETECTIONS, compute_coco_ap
from mmfsod.evaluation.matching import compute_eleven_point_ap, compute_precision_recall_curves

MEASURES = {"voc07": ("AP50",), "coco": ("AP", "AP50", "AP75")}
METRIC_TITLES = {"voc07": "VOC07 11-point AP at IoU 0.5", "coco": "COCO AP at IoU 0.5 to 0.95"}


def evaluate(
    test_set: LabelSet,
    detections: Sequence[Detections],
    classes: Sequence[str],
    metric: str,
    novel: Sequence[str] = (),
    max_detections: int = MAX_DETECTIONS,
) -> dict[str, Any]:
    """Compute AP in percent.

    Args:
        test_set: The ground truth.
        detections: One entry for each record of `test_set`.
        classes: The model's class names, which are matched to the ground truth by name.
        metric: "voc07" or "coco".
        novel: The novel classes, for the means with the prefixes `n` and `b`.
        max_detections: The number of detections of each class in each image that "coco" scores.

    Returns:
        The content of metrics.json. A class without ground truth has None and is excluded from the means,
        and a mean over no class is None. `not_in_model` lists the ground-truth classes outside `classes`.
    """
    records = test_set.records
    if metric not in MEASURES:
        raise UserError(f"There is no metric {metric!r}. Choose {' or '.join(MEASURES)}.")
    if len(detections) != len(records):
        raise ValueError(f"{len(detections)} sets of detections for {len(records)} test images")
    gt_classes = {box.label for record in records for box in record.boxes}
    if gt_classes.isdisjoint(classes):
        raise UserError(
            f"The test set has no box of the model's classes ({', '.join(classes)}); it has "
            f"{', '.join(sorted(gt_classes)) or 'no box at all'}. Check that the data match the model."
        )
    for record, (boxes, scores, _) in zip(records, detections, strict=True):
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise UserError(f"The detections in {record.name} are not finite. Train the model again.")

    if metric == "coco":
        class_ap = compute_coco_ap(records, detections, classes, max_detections)
    else:
        curves = compute_precision_recall_curves(records, detections, classes)
        class_ap = {name: {"AP50": compute_eleven_point_ap(curve)} for name, curve in curves.items()}

    metrics: dict[str, Any] = {"metric": metric}
    groups = {"": set(classes), "n": set(novel), "b": set(classes) - set(novel)}
    for prefix, members in groups.items():
        for measure in MEASURES[metric]:
            values = [100 * ap[measure] for name, ap in class_ap.items() if name in members]
            metrics[prefix + measure] = fmean(values) if values else None
    metrics["per_class"] = {
        name: {key: 100 * class_ap[name][key] if name in class_ap else None for key in MEASURES[metric]}
        for name in classes
    }
    metrics["novel"] = [name for name in classes if name in novel]
    metrics["not_in_model"] = sorted(gt_classes.difference(classes))
    return metrics


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Format the result of `evaluate` as a table for the terminal: one row per class, then the means."""
    measures, novel = MEASURES[metrics["metric"]], metrics["novel"]
    rows = [
        (f"{name} (novel)" if name in novel else name, [values[measure] for measure in measures])
        for name, values in metrics["per_class"].items()
    ]
    means = {"b": "base mean", "n": "novel mean", "": "mean"} if novel else {"": "mean"}
    rows += [(title, [metrics[prefix + measure] for measure in measures]) for prefix, title in means.items()]

    width = max(len(title) for title, _ in rows)
    lines = [
        title.ljust(width) + "".join(f"{'-':>7}" if value is None else f"{value:7.1f}" for value in values)
        for title, values in rows
    ]
    lines.insert(-len(means), "-" * len(lines[0]))
    lines.insert(0, " " * width + "".join(f"{measure:>7}" for measure in measures))
    if metrics["not_in_model"]:
        lines.append(f"Not in the model, so not scored: {', '.join(metrics['not_in_model'])}")
    return "\n".join([METRIC_TITLES[metrics["metric"]], *lines])
