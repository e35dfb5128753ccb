"""Reading Label Studio's native JSON: a list of tasks, with coordinates in percent of the upright image."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from mmfsod.data.formats import geometry, parsing
from mmfsod.data.formats.class_names import IGNORE_LABEL
from mmfsod.data.formats.entry import Coordinates, Entry, Export
from mmfsod.data.formats.geometry import ZERO_AREA, Extent, rotate_extent
from mmfsod.data.formats.layout import is_image, read_subset_field
from mmfsod.data.formats.parsing import parse_class_name, parse_number, parse_size
from mmfsod.data.records import Box, Record
from mmfsod.errors import UserError

_UNSUPPORTED_KEYS = {
    "rle": "a brush mask",
    "imageDataURL": "a bitmask",
    "vertices": "a vector shape",
    "sequence": "a video track",
    "item_index": "a region of a multi-image task",
}


def read_label_studio_export(path: Path) -> Export:
    """Read one entry for each submitted annotation. Drafts, predictions and skipped tasks are not labels."""
    with parsing.wrap_read_errors(path, "Label Studio JSON"):
        entries, unlabeled = [], []
        for task in parsing.parse_json(path):
            name = _get_image_name(task)
            annotations = task.get("annotations") or task.get("completions") or []
            annotations = [a for a in annotations if not (a.get("was_cancelled") or a.get("skipped"))]
            if not annotations:
                unlabeled.append(name)

            for annotation in [a for a in annotations if a.get("ground_truth")] or annotations:
                entry = _read_entry(name, annotation.get("result") or [], f"{path}, task {task.get('id')}")
                entries.append(entry._replace(subset=read_subset_field(task["data"])))
        return Export((), entries, tuple(unlabeled))


def _get_image_name(task: dict[str, Any]) -> str:
    """Return the task's image under any data key, without the query string of a signed URL."""
    texts = {
        key: re.sub(r"\?(?!d=).*", "", text) for key, text in task["data"].items() if isinstance(text, str)
    }
    names = [texts["image"]] if "image" in texts else list(filter(is_image, texts.values()))
    if len(names) != 1:
        raise ValueError(f"the data of task {task.get('id')} names {len(names)} images, expected 1")
    return names[0]


def _read_entry(name: str, results: list[dict[str, Any]], location: str) -> Entry:
    # A <Rectangle> and its <Labels> or <Choices> are separate results with one id.
    regions: dict[Any, dict[str, Any]] = defaultdict(dict)
    for index, result in enumerate(results):
        regions[result.get("id") or index] |= result | (result.get("value") or {})
    sizes = ((r["original_width"], r["original_height"]) for r in results if r.get("original_width"))
    size = next(sizes, None)
    width, height = map(parse_size, size or (1, 1))
    boxes = []
    for region in regions.values():
        if unsupported := [text for key, text in _UNSUPPORTED_KEYS.items() if region.get(key) is not None]:
            raise UserError(f"{location} has {unsupported[0]}, which is unsupported. Redraw it as a box.")
        if "x" not in region and "points" not in region:  # a whole-image choice, or a relation
            continue
        if region.get("rotation") and not size:
            raise ValueError(f"a region of {name} has a rotation but no original_width")
        labels = [label for key, value in region.items() if key.endswith("labels") for label in value]
        labels = labels or region.get("choices") or [IGNORE_LABEL]
        xyxy = _read_extent(region, width / 100, height / 100)
        boxes += [Box(parse_class_name(label), *xyxy) for label in labels]
    record = Record(name, Path(name), width, height, tuple(boxes))
    return Entry(record, Coordinates.UPRIGHT if size else Coordinates.RELATIVE)


def _read_extent(region: dict[str, Any], scale_x: float, scale_y: float) -> Extent:
    """Rotation applies in pixels: about a rectangle's (x, y) corner, and about an ellipse's center."""

    def to_pixels(x: Any, y: Any) -> tuple[float, float]:
        return parse_number(x) * scale_x, parse_number(y) * scale_y

    if "points" in region:
        values = [value for x, y in region["points"] for value in to_pixels(x, y)]
        return geometry.compute_polygon_extent(values) if values else ZERO_AREA
    (x, y), degrees = to_pixels(region["x"], region["y"]), parse_number(region.get("rotation") or 0)
    if "radiusX" in region:
        radius_x, radius_y = to_pixels(region["radiusX"], region["radiusY"])
        return geometry.compute_ellipse_extent(x, y, radius_x, radius_y, degrees)
    if "height" not in region:  # a keypoint
        return ZERO_AREA
    width, height = to_pixels(region["width"], region["height"])
    return rotate_extent((x, y, x + width, y + height), degrees, pivot=(x, y))
