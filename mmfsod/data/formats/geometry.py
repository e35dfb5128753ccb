"""Axis-aligned extents of the shapes that annotation tools export."""

import math
from collections.abc import Hashable, Iterable

from mmfsod.data.records import Box

Extent = tuple[float, float, float, float]

# For points, lines and empty shapes. Such a box is dropped and counted when its image is paired.
ZERO_AREA: Extent = (0.0, 0.0, 0.0, 0.0)


def compute_polygon_extent(coordinates: Iterable[float]) -> Extent:
    """Return the extent of the vertices x1, y1, x2, y2, ..., or raise `ValueError` if one is incomplete."""
    values = list(coordinates)
    if not values or len(values) % 2:
        raise ValueError("a shape's points are missing or incomplete")
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def rotate_extent(xyxy: Extent, degrees: float, pivot: tuple[float, float] | None = None) -> Extent:
    """Return the extent of a rectangle rotated clockwise about `pivot`, by default its center."""
    if not degrees:
        return xyxy
    x1, y1, x2, y2 = xyxy
    pivot_x, pivot_y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (x1, x2) for y in (y1, y2)]
    corners = ((pivot_x + x * cos - y * sin, pivot_y + x * sin + y * cos) for x, y in offsets)
    return compute_polygon_extent(value for corner in corners for value in corner)


def compute_ellipse_extent(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Extent:
    """Return the extent of an ellipse rotated about its center (`x`, `y`)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def merge_groups(shapes: Iterable[tuple[Box, Hashable | None]]) -> tuple[Box, ...]:
    """Merge the boxes of each label and group id into their extent. A group id of None is never merged."""
    boxes: dict[Hashable, Box] = {}
    for index, (box, group_id) in enumerate(shapes):
        key = index if group_id is None or box.xyxy == ZERO_AREA else (box.label, group_id)
        if other := boxes.get(key):
            box = Box(box.label, *compute_polygon_extent(box.xyxy + other.xyxy), box.difficult, box.crowd)
        boxes[key] = box
    return tuple(boxes.values())
