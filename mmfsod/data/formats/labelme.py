"""Reading LabelMe JSON, which has one file of shapes per image."""

import math
from pathlib import Path
from typing import Any

from mmfsod.data.formats import parsing
from mmfsod.data.formats.geometry import ZERO_AREA, compute_polygon_extent, merge_groups
from mmfsod.data.formats.parsing import parse_class_name, parse_flag, parse_number, parse_size
from mmfsod.data.records import Box, Record

_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_GROUPED_SHAPES = ("polygon", "mask", None)


def read_labelme_record(path: Path) -> Record:
    """Read one file. Polygons of one label and group are merged; points and lines get a zero-area box."""
    with parsing.wrap_read_errors(path, "LabelMe JSON"):
        content = parsing.parse_json_object(path)
        boxes = merge_groups(
            (_read_box(shape), shape.get("group_id") if shape.get("shape_type") in _GROUPED_SHAPES else None)
            for shape in content["shapes"]
        )
        name = content.get("imagePath") or ""
        width, height = parse_size(content.get("imageWidth")), parse_size(content.get("imageHeight"))
        return Record(name, Path(name), width, height, boxes)


def _read_box(shape: dict[str, Any]) -> Box:
    points = [(parse_number(x), parse_number(y)) for x, y in shape["points"]]
    if len(points) < 2 or shape.get("shape_type") in _SHAPES_WITHOUT_AREA:
        xyxy = ZERO_AREA
    elif shape.get("shape_type") == "circle":
        (x, y), radius = points[0], math.dist(*points)
        xyxy = (x - radius, y - radius, x + radius, y + radius)
    else:
        xyxy = compute_polygon_extent(value for point in points for value in point)
    flags = shape | (shape.get("flags") or {})
    difficult, crowd = parse_flag(flags.get("difficult")), parse_flag(flags.get("iscrowd"))
    return Box(parse_class_name(shape["label"]), *xyxy, difficult, crowd)
