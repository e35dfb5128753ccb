"""Reconciling labels with their images' size and orientation, and counting the repairs."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from mmfsod.data.formats.entry import Coordinates, Entry
from mmfsod.data.records import Box, Record
from mmfsod.errors import UserError

ImageHeader = tuple[int, int, int]  # upright width, upright height, EXIF orientation

# Rounding, and tools that count VOC's pixels from 0, exceed the image bounds by up to this many pixels.
_TOLERANCE_PIXELS = 1.001


class Problems:
    """The count and the first example of each category of problem."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, object] = {}

    def add(self, category: str, example: object, count: int = 1) -> None:
        """Add `count` occurrences of `category`. A count of 0 is ignored."""
        if count:
            self._counts[category] += count
            self._examples.setdefault(category, example)

    def format_lines(self) -> list[str]:
        """Return one printable line for each category."""
        lines = (f"{key}: {count} (first: {self._examples[key]})" for key, count in self._counts.items())
        return [line.encode(errors="backslashreplace").decode() for line in lines]


def infer_exif_ignored(entries: Iterable[tuple[Entry, ImageHeader]]) -> bool | None:
    """Infer whether the annotation tool ignored EXIF orientation, from the images whose axes it swaps.

    Returns:
        None if no such image declares its size, or if they disagree.
    """
    votes = set()
    for entry, (width, height, orientation) in entries:
        record, swaps_axes = entry.record, orientation >= 5 and width != height
        if entry.coordinates is Coordinates.DECLARED and swaps_axes and record.boxes:
            if (record.width, record.height) == (height, width):
                votes.add(not _fits_only_upright(record, width, height))
            elif (record.width, record.height) == (width, height):
                votes.add(False)
    return votes.pop() if len(votes) == 1 else None


def convert_to_upright(
    entry: Entry, header: ImageHeader, source: Path, ignores_exif: bool | None, problems: Problems
) -> Record:
    """Return the entry's record in the pixels of its upright image.

    Args:
        entry: The labels as stated in the file `source`.
        header: The image's upright size and EXIF orientation.
        source: The label file, for messages.
        ignores_exif: The result of `infer_exif_ignored`. It decides where the declared size cannot.
        problems: Receives each repair.
    """
    record, (width, height, orientation) = entry.record, header
    declared, boxes = (record.width, record.height), record.boxes
    is_swapped = orientation >= 5 and declared == (height, width) and width != height
    if entry.coordinates is Coordinates.RELATIVE:
        boxes = _scale_boxes(boxes, width, height)
    elif _is_normalized(boxes):
        raise UserError(
            f"The boxes of {record.name} in {source} are fractions of the image size, but the format "
            "expects pixels. Multiply them by the image's width and height."
        )
    elif not boxes or (is_swapped and entry.coordinates is Coordinates.UPRIGHT):
        pass
    elif declared == (width, height) or not all(declared):
        is_undecided = orientation > 1 and (orientation < 5 or width == height or not all(declared))
        if is_undecided and entry.coordinates is Coordinates.DECLARED:
            if ignores_exif:
                boxes = _apply_orientation(record, header, problems)
            elif ignores_exif is None:
                problems.add("images with an EXIF orientation whose boxes are assumed upright", record.name)
    elif _fits_only_upright(record, width, height):
        problems.add("declared sizes ignored, as the boxes fit only the actual size", record.name)
    elif is_swapped:
        boxes = _apply_orientation(record, header, problems)
    elif math.isclose(record.width * height, record.height * width, rel_tol=0.01):
        problems.add("images of another size than declared, boxes rescaled", record.name)
        boxes = _scale_boxes(boxes, width / record.width, height / record.height)
    else:
        raise UserError(
            f"{source} gives {record.width} x {record.height} for {record.path}, which is "
            f"{width} x {height}. Use the image that was labelled, or correct the size."
        )
    return record._replace(width=width, height=height, boxes=boxes)


def sanitize_boxes(record: Record, problems: Problems) -> Record:
    """Order the corners, clip to the frame if its size is known, and drop zero-area and duplicate boxes."""
    width, height = float(record.width or math.inf), float(record.height or math.inf)
    boxes = []
    for box in record.boxes:
        if not (0 <= box.x1 < box.x2 <= width and 0 <= box.y1 < box.y2 <= height):
            (x1, x2), (y1, y2) = sorted((box.x1, box.x2)), sorted((box.y1, box.y2))
            unclipped = box._replace(x1=x1, y1=y1, x2=x2, y2=y2)
            box = box._replace(x1=max(x1, 0.0), y1=max(y1, 0.0), x2=min(x2, width), y2=min(y2, height))
            if box.x1 >= box.x2 or box.y1 >= box.y2:
                category = "zero-area boxes" if x1 == x2 or y1 == y2 else "boxes wholly outside their image"
                problems.add(f"{category} dropped", record.name)
                continue
            if not _are_inside((unclipped,), width, height):
                problems.add("out-of-frame boxes clipped", record.name)
        boxes.append(box)
    distinct_boxes = tuple(dict.fromkeys(boxes))
    problems.add("duplicate boxes dropped", record.name, len(boxes) - len(distinct_boxes))
    return record._replace(boxes=distinct_boxes)


def _is_normalized(boxes: tuple[Box, ...]) -> bool:
    """Return whether some box has an area, and every box lies at the origin and spans at most a pixel."""
    spans = (span for box in boxes for span in ((box.x1, box.x2), (box.y1, box.y2)))
    is_subpixel = all(-1 <= start < 1 and end - max(start, 0) <= 1 for start, end in spans)
    return is_subpixel and any(box.x2 > max(box.x1, 0) and box.y2 > max(box.y1, 0) for box in boxes)


def _fits_only_upright(record: Record, width: int, height: int) -> bool:
    boxes = record.boxes
    return _are_inside(boxes, width, height) and not _are_inside(boxes, record.width, record.height)


def _are_inside(boxes: tuple[Box, ...], width: float, height: float) -> bool:
    return all(max(-box.x1, -box.y1, box.x2 - width, box.y2 - height) < _TOLERANCE_PIXELS for box in boxes)


def _scale_boxes(boxes: tuple[Box, ...], x: float, y: float) -> tuple[Box, ...]:
    return tuple(b._replace(x1=b.x1 * x, y1=b.y1 * y, x2=b.x2 * x, y2=b.y2 * y) for b in boxes)


def _apply_orientation(record: Record, header: ImageHeader, problems: Problems) -> tuple[Box, ...]:
    """Map the boxes from the stored pixels to the upright ones."""
    problems.add("images whose boxes were transformed by their EXIF orientation", record.name)
    width, height, orientation = header
    boxes = []
    for box in record.boxes:
        x1, y1, x2, y2 = (box.y1, box.x1, box.y2, box.x2) if orientation >= 5 else box.xyxy
        if orientation in (2, 3, 6, 7):
            x1, x2 = width - x2, width - x1
        if orientation in (3, 4, 7, 8):
            y1, y2 = height - y2, height - y1
        boxes.append(box._replace(x1=x1, y1=y1, x2=x2, y2=y2))
    return tuple(boxes)
