"""Reading CVAT's native XML export, "CVAT for images 1.1"."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from mmfsod.data.formats import geometry, parsing
from mmfsod.data.formats.entry import Coordinates, Emptiness, Entry, Export
from mmfsod.data.formats.geometry import ZERO_AREA, Extent, merge_groups, rotate_extent
from mmfsod.data.formats.layout import infer_subset
from mmfsod.data.formats.parsing import parse_class_name, parse_flag, parse_number, parse_size
from mmfsod.data.records import Box, Record

_SHAPES_WITHOUT_AREA = ("points", "polyline", "skeleton")


def read_cvat_export(path: Path) -> Export:
    """Read every <image> of `path`. CVAT lists an image whether or not anyone has annotated it."""
    with parsing.wrap_read_errors(path, "CVAT XML"):
        root = parsing.parse_xml(path, parsing.MAX_LIST_MIB, "annotations")
        classes = dict.fromkeys(
            parse_class_name(label.findtext("name"))
            for label in root.findall("meta/*/labels/label")
            if label.findtext("type") not in ("tag", *_SHAPES_WITHOUT_AREA)
        )
        return Export(tuple(classes), [_read_entry(image) for image in root.findall("image")])


def _read_entry(image: Element) -> Entry:
    shapes = (shape for shape in image if shape.tag != "tag" and not parse_flag(shape.get("outside")))
    boxes = merge_groups((_read_box(shape), _get_group_id(shape)) for shape in shapes)
    width, height = (parse_size(image.get(key)) for key in ("width", "height"))
    record = Record(image.attrib["name"], Path(image.attrib["name"]), width, height, boxes)
    return Entry(record, Coordinates.DECLARED, Emptiness.AMBIGUOUS, infer_subset(image.get("subset", "")))


def _get_group_id(shape: Element) -> str | None:
    """Grouped polygons and masks are fragments of one object. Grouped boxes stay separate objects."""
    group_id = shape.get("group_id")
    return group_id if shape.tag in ("polygon", "mask") and group_id != "0" else None


def _read_box(shape: Element) -> Box:
    flags = {attribute.get("name") for attribute in shape.findall("attribute") if parse_flag(attribute.text)}
    is_crowd = not flags.isdisjoint(("is_crowd", "iscrowd"))
    return Box(parse_class_name(shape.get("label")), *_read_extent(shape), "difficult" in flags, is_crowd)


def _read_extent(shape: Element) -> Extent:
    def read_numbers(*keys: str) -> list[float]:
        return [parse_number(shape.attrib[key]) for key in keys]

    degrees = parse_number(shape.get("rotation") or 0)
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = read_numbers("xtl", "ytl", "xbr", "ybr")
            return rotate_extent((x1, y1, x2, y2), degrees)
        case "ellipse":
            x, y, radius_x, radius_y = read_numbers("cx", "cy", "rx", "ry")
            return geometry.compute_ellipse_extent(x, y, radius_x, radius_y, degrees)
        case "mask":
            x, y, width, height = read_numbers("left", "top", "width", "height")
            return x, y, x + width, y + height
        case "polygon":
            return geometry.compute_polygon_extent(
                map(parse_number, re.split("[,;]", shape.attrib["points"]))
            )
        case "cuboid":
            vertices = [corner + face for corner in ("tl", "tr", "bl", "br") for face in "12"]
            keys = (axis + vertex for vertex in vertices for axis in "xy")
            return geometry.compute_polygon_extent(read_numbers(*keys))
        case tag if tag in _SHAPES_WITHOUT_AREA:
            return ZERO_AREA
    raise ValueError(f"the shape <{shape.tag}> is not supported")
