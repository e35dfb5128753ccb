"""PASCAL VOC XML, and the XML of the LabelMe web tool, which has polygons instead of boxes."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from mmfsod.data.formats import parsing
from mmfsod.data.formats.geometry import Extent, compute_polygon_extent, rotate_extent
from mmfsod.data.formats.parsing import parse_class_name, parse_flag, parse_number, parse_size
from mmfsod.data.records import Box, Record

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# CVAT stores a rotated box unrotated, with its angle in degrees among the <attributes>.
_ROTATION = re.compile(r"(?<!\w)rotation[\s=]+(-?\d[\d.e+-]*)")


def read_voc_xml(xml_path: Path) -> tuple[int, int, tuple[Box, ...]]:
    """Return the declared width and height (0 if absent) and every object's box, unclipped."""
    record = _read_xml(xml_path)
    return record.width, record.height, record.boxes


def read_voc_record(xml_path: Path) -> Record:
    """Read one file. A box whose minimum equals its maximum, an accidental click, gets zero area."""
    record = _read_xml(xml_path)
    boxes = (box._replace(x2=box.x1) if _is_click(box) else box for box in record.boxes)
    return record._replace(boxes=tuple(boxes))


def format_voc_xml(record: Record) -> str:
    """Return the content of the VOC XML file for `record`."""
    root = Element("annotation")
    SubElement(root, "filename").text = record.name
    size = SubElement(root, "size")
    for tag, length in (("width", record.width), ("height", record.height), ("depth", 3)):
        SubElement(size, tag).text = str(length)
    for box in record.boxes:
        element = SubElement(root, "object")
        SubElement(element, "name").text = box.label
        SubElement(element, "difficult").text = str(int(box.difficult))
        corners = SubElement(element, "bndbox")
        for tag, value in zip(_CORNERS, (box.x1 + 1, box.y1 + 1, box.x2, box.y2), strict=True):
            SubElement(corners, tag).text = f"{value:.10g}"
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _is_click(box: Box) -> bool:
    return math.isclose(box.x2 - box.x1, 1) or math.isclose(box.y2 - box.y1, 1)


def _read_xml(xml_path: Path) -> Record:
    with parsing.wrap_read_errors(xml_path, "VOC XML"):
        root = parsing.parse_xml(xml_path, parsing.MAX_LABEL_MIB, "annotation")
        width = parse_size(root.findtext("size/width") or root.findtext("imagesize/ncols"))
        height = parse_size(root.findtext("size/height") or root.findtext("imagesize/nrows"))
        objects = (node for node in root.findall("object") if not parse_flag(node.findtext("deleted")))
        # Roboflow adds 1 to all four corners, where VOC adds it only to the minima.
        max_offset = int(root.findtext("source/database") == "roboflow.ai")
        name = root.findtext("filename", "").strip()
        return Record(name, Path(name), width, height, tuple(_read_box(o, max_offset) for o in objects))


def _read_box(element: Element, max_offset: int) -> Box:
    label = parse_class_name(element.findtext("name", "").strip())
    attributes = " ".join(text for node in element.findall("attributes") for text in node.itertext())
    degrees = parse_number(match[1]) if (match := _ROTATION.search(attributes)) else 0
    xyxy = rotate_extent(_read_extent(element, label, max_offset), degrees)
    return Box(label, *xyxy, parse_flag(element.findtext("difficult")))


def _read_extent(element: Element, label: str, max_offset: int) -> Extent:
    if (rotated := element.find("robndbox")) is not None:  # roLabelImg
        x, y, width, height = (parse_number(rotated.findtext(tag)) for tag in ("cx", "cy", "w", "h"))
        xyxy = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return rotate_extent(xyxy, math.degrees(parse_number(rotated.findtext("angle"))))
    if (corners := element.find("bndbox")) is not None:
        x1, y1, x2, y2 = (parse_number(corners.findtext(tag)) for tag in _CORNERS)
        return min(x1, x2) - 1, min(y1, y2) - 1, max(x1, x2) - max_offset, max(y1, y2) - max_offset
    if points := element.findall("polygon/pt"):
        return compute_polygon_extent(parse_number(point.findtext(axis)) for point in points for axis in "xy")
    raise ValueError(f"the object {label!r} has no <bndbox>")
