"""Restricting labels and detections to the classes that `--classes` names."""

from collections.abc import Collection, Sequence

import numpy as np

from mmfsod.data.formats import make_unknown_class_error
from mmfsod.data.records import Detections, LabelSet
from mmfsod.errors import UserError


def resolve_classes(requested: Collection[str] | None, available: Sequence[str]) -> list[str]:
    """Return the `requested` names in the order of `available`, or all for None. An unknown name raises."""
    if requested is None:
        return list(available)
    if isinstance(requested, str) or not requested:
        raise UserError(f"classes is {requested!r}; expected a list of one or more class names.")
    if unknown := [name for name in requested if name not in available]:
        raise make_unknown_class_error(unknown[0], available)
    return [name for name in available if name in requested]


def filter_labels(labels: LabelSet, classes: Sequence[str]) -> LabelSet:
    """Return all images of `labels` with only the boxes of `classes`."""
    records = [r._replace(boxes=tuple(b for b in r.boxes if b.label in classes)) for r in labels.records]
    return LabelSet(tuple(classes), records)


def filter_detections(
    detections: Detections, model_classes: Sequence[str], classes: Sequence[str]
) -> Detections:
    """Return the detections of `classes`, with labels that index `classes` instead of `model_classes`."""
    new_labels = np.array([classes.index(name) if name in classes else -1 for name in model_classes])
    labels = new_labels[detections.labels]
    return Detections(detections.boxes[labels >= 0], detections.scores[labels >= 0], labels[labels >= 0])
