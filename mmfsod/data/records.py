"""The record types that label readers return and all other packages use.

Coordinates are continuous pixels of the upright (EXIF-rotated) image: its corner is (0, 0) and a box's
width is x2 - x1. VOC's 1-based inclusive (xmin, ymin, xmax, ymax) is (xmin - 1, ymin - 1, xmax, ymax).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmfsod.data.value_ranges import ValueRanges


class Box(NamedTuple):
    """One annotated object, with VOC's `difficult` flag and COCO's `iscrowd` flag."""

    label: str
    x1: float
    y1: float
    x2: float
    y2: float
    difficult: bool = False
    crowd: bool = False

    @property
    def xyxy(self) -> tuple[float, float, float, float]:
        return self.x1, self.y1, self.x2, self.y2

    @property
    def is_target(self) -> bool:
        """Whether the box is ground truth that a detector must find: neither difficult nor a crowd."""
        return not (self.difficult or self.crowd)


def boxes_to_xyxy(boxes: Iterable[Box]) -> np.ndarray:
    """Return the (N, 4) corner coordinates of `boxes`. N may be 0."""
    return np.array([box.xyxy for box in boxes], np.float64).reshape(-1, 4)


class Record(NamedTuple):
    """One image and its boxes. `name` is unique in its data set, and is the `file_name` in all outputs."""

    name: str
    path: Path
    width: int
    height: int
    boxes: tuple[Box, ...] = ()
    # The scaling of its samples if they are not 8-bit; see `attach_value_ranges`.
    value_ranges: ValueRanges | None = None


@dataclass(frozen=True)
class LabelSet:
    """Labeled images, and the class names in the order of their indices."""

    classes: tuple[str, ...]
    records: list[Record]


class Detections(NamedTuple):
    """The detections of one image, by descending score. `labels` index the model's class names."""

    boxes: np.ndarray  # (N, 4) x1, y1, x2, y2
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,)
