"""Counts and sizes of a label set's boxes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from mmfsod.data.records import LabelSet, Record


def count_boxes(labels: LabelSet) -> Counter[str]:
    """Return the number of non-crowd boxes by class name."""
    return Counter(box.label for record in labels.records for box in record.boxes if not box.crowd)


def compute_relative_box_sides(labels: LabelSet) -> dict[str, float]:
    """Return each class's median of sqrt(box area), as a fraction of the image's long side."""
    sides: dict[str, list[float]] = {}
    for record in labels.records:
        for box in record.boxes:
            side = ((box.x2 - box.x1) * (box.y2 - box.y1)) ** 0.5
            sides.setdefault(box.label, []).append(side / max(record.width, record.height))
    return {name: float(np.median(values)) for name, values in sides.items()}


def compute_box_side_percentiles(records: Iterable[Record]) -> dict[str, list[float]]:
    """Return each class's 10th, 50th and 90th percentile of sqrt(box area), in pixels."""
    sides: dict[str, list[float]] = {}
    for box in (box for record in records for box in record.boxes):
        sides.setdefault(box.label, []).append(((box.x2 - box.x1) * (box.y2 - box.y1)) ** 0.5)
    return {name: np.percentile(values, [10, 50, 90]).tolist() for name, values in sides.items()}


def compute_label_statistics(labels: LabelSet) -> dict[str, Any]:
    """Return the image counts, box counts, and box and image sizes that a model file stores."""
    image_sides = [sorted((record.width, record.height), reverse=True) for record in labels.records]
    return {
        "images": len(labels.records),
        "empty_images": sum(not record.boxes for record in labels.records),
        "box_counts": dict(count_boxes(labels)),
        "relative_box_sides": compute_relative_box_sides(labels),
        "image_sides": np.median(image_sides, axis=0).tolist(),  # The long side and the short one.
        "max_image_boxes": max(len(record.boxes) for record in labels.records),
    }
