"""Merging the detections of overlapping views of one image, so that each object has one whole box.

Two detections of a class in different views match if their boxes agree within the area that both views
cover. Unlike plain NMS, this also matches the fragments of an object that a tile's edge truncates.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmfsod.data.records import Detections
from mmfsod.evaluation.matching import pairwise_iou

MATCH_IOU = 0.45
# A box that ends within this fraction of its view's long side from an inner edge counts as truncated.
EDGE_MARGIN = 0.02
# A match with a lower score, relative to the best one of its object, has no effect on the merged box.
MIN_RELATIVE_SCORE = 0.4
# A box whose center is within this fraction of the overlap from an inner edge is left to the neighbor.
BORDER_FRACTION = 0.35


class View(NamedTuple):
    """The detections in one window of an image, in image coordinates."""

    window: np.ndarray  # (4,) x1, y1, x2, y2
    detections: Detections
    overlap: float = 0  # With its neighbors, in pixels.


def merge_views(views: Sequence[View], width: int, height: int) -> Detections:
    """Merge the views of an image.

    Args:
        views: At least one view, of any sizes.
        width: The image's width.
        height: The image's height.

    Returns:
        One detection for each object, by descending score. It has the best score of the object's matches,
        and the box of the best one that is not truncated or, failing that, the union of the fragments.
    """
    image_window = np.array([0, 0, width, height])
    views = [_drop_border_detections(view, image_window) for view in views]
    boxes, scores, labels = map(np.concatenate, zip(*(view.detections for view in views), strict=True))
    is_truncated = np.concatenate(
        [is_near_inner_edge(v.detections.boxes, v.window, image_window, _get_margin(v)) for v in views]
    )
    view_indices = np.repeat(np.arange(len(views)), [len(view.detections.scores) for view in views])
    matches = _match_views(views)

    is_merged = np.zeros(len(scores), bool)
    keep_indices = []
    for seed in np.argsort(-scores, kind="stable").tolist():
        if is_merged[seed]:
            continue
        is_merged[seed] = True
        members, member_views = [seed], {view_indices[seed]}
        for member in members:  # Grows while it is traversed: a fragment leads to the next tile's.
            candidates = [index for index in matches[member] if not is_merged[index]]
            for index in sorted(candidates, key=lambda index: -scores[index]):
                is_merged[index] = True
                is_strong = scores[index] >= MIN_RELATIVE_SCORE * scores[seed]
                if is_truncated[member] and is_strong and view_indices[index] not in member_views:
                    members.append(index)
                    member_views.add(view_indices[index])
        if whole := [index for index in members if not is_truncated[index]]:
            boxes[seed] = boxes[max(whole, key=lambda index: scores[index])]
        else:
            boxes[seed] = np.concatenate([boxes[members, :2].min(0), boxes[members, 2:].max(0)])
        keep_indices.append(seed)
    return Detections(boxes[keep_indices], scores[keep_indices], labels[keep_indices])


def _get_margin(view: View) -> float:
    return EDGE_MARGIN * (view.window[2:] - view.window[:2]).max()


def is_near_inner_edge(
    boxes: np.ndarray, window: np.ndarray, image_window: np.ndarray, margin: float
) -> np.ndarray:
    """Return which of (N, 4) `boxes` end within `margin` of a `window` edge that is not the image's."""
    return ((np.abs(boxes - window) < margin) & (window != image_window)).any(1)


def _drop_border_detections(view: View, image_window: np.ndarray) -> View:
    boxes = view.detections.boxes
    centers = np.tile((boxes[:, :2] + boxes[:, 2:]) / 2, 2)
    in_border = is_near_inner_edge(centers, view.window, image_window, BORDER_FRACTION * view.overlap)
    return view._replace(detections=Detections(*(field[~in_border] for field in view.detections)))


def _match_views(views: Sequence[View]) -> dict[int, list[int]]:
    """Return each detection's matches, by index into the concatenated detections of `views`."""
    windows = np.stack([view.window for view in views])
    offsets = np.cumsum([0, *(len(view.detections.scores) for view in views)])
    matches = defaultdict(list)
    for first, window in enumerate(windows):
        lower, upper = (
            np.maximum(window[:2], windows[:first, :2]),
            np.minimum(window[2:], windows[:first, 2:]),
        )
        for second in np.flatnonzero((upper > lower).all(1)).tolist():
            (rows, row_boxes, row_labels), (columns, column_boxes, column_labels) = (
                _clip_detections(views[index].detections, lower[second], upper[second])
                for index in (first, second)
            )
            is_match = (pairwise_iou(row_boxes, column_boxes) > MATCH_IOU) & (
                row_labels[:, None] == column_labels
            )
            row_hits, column_hits = is_match.nonzero()
            pairs = np.stack([rows[row_hits] + offsets[first], columns[column_hits] + offsets[second]], 1)
            for row, column in pairs.tolist():
                matches[row].append(column)
                matches[column].append(row)
    return matches


def _clip_detections(
    detections: Detections, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices, clipped boxes and labels of the detections that reach into a rectangle."""
    boxes = detections.boxes.clip(np.tile(lower, 2), np.tile(upper, 2))
    indices = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
    return indices, boxes[indices], detections.labels[indices]
