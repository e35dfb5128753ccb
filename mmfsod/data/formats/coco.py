"""Reading and writing COCO JSON."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from pycocotools import mask as coco_mask

from mmfsod.data.formats import parsing
from mmfsod.data.formats.entry import Coordinates, Emptiness, Entry, Export
from mmfsod.data.formats.geometry import ZERO_AREA, Extent, compute_polygon_extent, rotate_extent
from mmfsod.data.formats.layout import read_subset_field
from mmfsod.data.formats.parsing import parse_class_name, parse_flag, parse_number, parse_size
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.errors import UserError
from mmfsod.files import atomic_path

# Fewer out-of-frame boxes than this are clipped, and not taken as evidence of corner coordinates.
MIN_OVERFLOW_COUNT = 3


def read_coco_json(path: Path) -> LabelSet:
    """Return the labels in `path` verbatim, without opening images or clipping boxes."""
    with parsing.wrap_read_errors(path, "COCO JSON"):
        return _read_labels(parsing.parse_json_object(path, _drop_mask), path)


def read_coco_export(path: Path) -> Export:
    """Read a user's COCO file, applying the conventions of the tool that wrote it."""
    with parsing.wrap_read_errors(path, "COCO JSON"):
        content = parsing.parse_json_object(path, _drop_mask)
        labels, images = _read_labels(content, path), _index_by_id(content["images"], "image")
        records = dict(zip(images, labels.records, strict=True))
        if _has_corner_boxes(content.get("annotations") or [], records):
            raise UserError(
                f"The boxes of {path} are corner coordinates [x1, y1, x2, y2], but COCO's bbox is "
                "[x, y, width, height]. Subtract x1 and y1 from the last two numbers."
            )
        # Label Studio declares the size before EXIF orientation, and gives boxes after it.
        contributor = info.get("contributor") if isinstance(info := content.get("info"), dict) else None
        coordinates = Coordinates.UPRIGHT if contributor == "Label Studio" else Coordinates.DECLARED
        entries = [
            Entry(record, coordinates, Emptiness.AMBIGUOUS, read_subset_field(images[image_id]))
            for image_id, record in records.items()
        ]
        return Export(labels.classes, entries)


def write_coco_json(path: Path, labels: LabelSet) -> None:
    """Write `labels` with absolute image paths, so that `read_coco_json` returns them exactly."""
    with open_coco_writer(path, labels.classes) as add:
        for record in labels.records:
            add(record)


@contextmanager
def open_coco_writer(path: Path, classes: Sequence[str]) -> Iterator[Callable[[Record], None]]:
    """Yield a function that appends a record in constant memory. `path` appears when the block exits."""
    ids = {name: index for index, name in enumerate(classes, 1)}
    image_ids, annotation_ids = count(1), count(1)
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8") as file,
        tempfile.TemporaryFile("w+", encoding="utf-8", dir=path.parent) as annotations,
    ):

        def add(record: Record) -> None:
            image_id = next(image_ids)
            file.write(_format_item(image_id, _make_image_fields(record)))
            for box in record.boxes:
                if box.label not in ids:
                    raise parsing.make_unknown_class_error(box.label, classes)
                fields = {"image_id": image_id, "category_id": ids[box.label], **_make_box_fields(box)}
                annotations.write(_format_item(next(annotation_ids), fields))

        categories = "".join(_format_item(index, {"name": name}) for name, index in ids.items())
        file.write(f'{{"info": {{}},\n"categories": [{categories}],\n"images": [')
        yield add
        file.write('],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}\n")


def _read_labels(content: dict[str, Any], path: Path) -> LabelSet:
    categories = _index_by_id(content["categories"], "category")
    images = _index_by_id(content["images"], "image")
    category_ids = sorted(categories, key=lambda key: (isinstance(key, str), key))
    names = {key: parse_class_name(categories[key]["name"]) for key in category_ids}
    boxes: dict[Any, list[Box]] = {key: [] for key in images}
    used = set()
    for annotation in content.get("annotations") or ():
        image, category = _normalize_id(annotation["image_id"]), _normalize_id(annotation["category_id"])
        if image not in boxes:
            raise ValueError(f"an annotation has the image id {image}, which 'images' lacks")
        if category not in names:
            raise parsing.make_unknown_id_error(str(path), category, names)
        used.add(category)
        boxes[image].append(_read_box(annotation, names[category]))
    super_categories = _find_super_categories(categories) - used
    classes = dict.fromkeys(name for key, name in names.items() if key not in super_categories)
    return LabelSet(tuple(classes), [_read_record(image, boxes[key]) for key, image in images.items()])


def _has_corner_boxes(annotations: list[dict[str, Any]], records: dict[Any, Record]) -> bool:
    """Return whether every bbox is valid as two corners, and the areas or the image sizes confirm it."""
    box_count = area_count = overflow_count = 0
    for annotation in annotations:
        if not annotation.get("bbox"):
            continue
        x1, y1, x2, y2 = map(parse_number, annotation["bbox"])
        record = records[_normalize_id(annotation["image_id"])]
        width, height = (record.width or math.inf) + 1, (record.height or math.inf) + 1
        if not (x1 <= x2 <= width and y1 <= y2 <= height):
            return False
        box_count += 1
        overflow_count += x1 + x2 > width or y1 + y2 > height
        if isinstance(area := annotation.get("area"), int | float) and area > 0:
            is_size_area = math.isclose(area, x2 * y2, rel_tol=0.05)
            area_count += math.isclose(area, (x2 - x1) * (y2 - y1), rel_tol=1e-3) and not is_size_area
    return area_count > box_count / 2 or overflow_count >= max(MIN_OVERFLOW_COUNT, box_count / 3)


def _drop_mask(entry: dict[str, Any]) -> dict[str, Any]:
    """Remove an annotation's mask during parsing, since masks dominate a COCO file's memory use."""
    attributes, is_rle = entry.get("attributes"), isinstance(entry.get("segmentation"), dict)
    if is_rle and isinstance(attributes, dict) and "occluded" in attributes:
        # CVAT sets iscrowd on every mask, only because it is run-length encoded.
        entry["iscrowd"] = attributes.get("is_crowd") or attributes.get("iscrowd")
    if entry.get("bbox"):
        entry.pop("segmentation", None)
    return entry


def _normalize_id(value: Any) -> Any:
    """Convert a decimal string to an int, since some converters mix both types for one id."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _index_by_id(entries: list[dict[str, Any]], entry_type: str) -> dict[Any, dict[str, Any]]:
    entries_by_id: dict[Any, dict[str, Any]] = {}
    for entry in entries:
        if entries_by_id.setdefault(_normalize_id(entry["id"]), entry) != entry:
            raise ValueError(f"the {entry_type} id {entry['id']} is given twice")
    return entries_by_id


def _find_super_categories(categories: dict[Any, dict[str, Any]]) -> set[Any]:
    """Return the ids of the super-categories that Roboflow lists as additional categories."""
    parents = {category.get("supercategory") for category in categories.values()}
    return {key for key, c in categories.items() if c.get("supercategory") == "none" and c["name"] in parents}


def _read_record(image: dict[str, Any], boxes: list[Box]) -> Record:
    name = image["file_name"]
    if not isinstance(name, str):
        raise ValueError(f"the file name of image {image['id']} is not text")
    width, height = parse_size(image.get("width")), parse_size(image.get("height"))
    return Record(name, Path(image.get("path") or name), width, height, tuple(boxes))


def _read_box(annotation: dict[str, Any], label: str) -> Box:
    xyxy = _read_extent(annotation)
    difficult = parse_flag(annotation.get("difficult") or annotation.get("ignore"))
    if isinstance(attributes := annotation.get("attributes"), dict):  # CVAT stores a rotated box unrotated
        xyxy = rotate_extent(xyxy, parse_number(attributes.get("rotation") or 0))
        difficult = difficult or parse_flag(attributes.get("difficult"))
    return Box(label, *xyxy, difficult, parse_flag(annotation.get("iscrowd")))


def _read_extent(annotation: dict[str, Any]) -> Extent:
    bbox, segmentation = annotation.get("bbox"), annotation.get("segmentation")
    if bbox:
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise ValueError(
                f"the bbox of annotation {annotation.get('id')} is not [x, y, width, height]; "
                f"a fifth number, such as a rotation, is not supported: {bbox}"
            )
        x1, y1, width, height = map(parse_number, bbox)
        if "corner" in annotation:
            right, bottom = map(parse_number, annotation["corner"])
            if (right - x1, bottom - y1) == (width, height):  # Otherwise the box was edited later.
                return x1, y1, right, bottom
        return x1, y1, x1 + width, y1 + height
    if isinstance(segmentation, dict):
        return _read_rle_extent(segmentation)
    if values := [parse_number(value) for polygon in segmentation or () for value in polygon]:
        return compute_polygon_extent(values)
    if annotation.keys().isdisjoint(("bbox", "segmentation")):
        raise ValueError(f"annotation {annotation.get('id')} has neither a bbox nor a segmentation")
    return ZERO_AREA


def _read_rle_extent(rle: dict[str, Any]) -> Extent:
    height, width = map(parse_size, rle["size"])
    if not (height and width):  # pycocotools divides by the height
        return ZERO_AREA
    sized_rle: Any = {"size": [height, width], "counts": rle["counts"]}
    if isinstance(rle["counts"], list):
        sized_rle = coco_mask.frPyObjects(sized_rle, height, width)
    x, y, box_width, box_height = coco_mask.toBbox(sized_rle).tolist()
    return x, y, x + box_width, y + box_height


def _format_item(item_id: int, fields: dict[str, Any]) -> str:
    return (",\n" if item_id > 1 else "\n") + json.dumps({"id": item_id, **fields})


def _make_image_fields(record: Record) -> dict[str, Any]:
    size = {"width": int(record.width), "height": int(record.height)}
    return {"file_name": record.name, "path": str(record.path.absolute()), **size}


def _make_box_fields(box: Box) -> dict[str, Any]:
    x1, y1, x2, y2 = map(float, box.xyxy)
    width, height = x2 - x1, y2 - y1
    fields = {"bbox": [x1, y1, width, height], "area": width * height, "iscrowd": int(box.crowd)}
    if box.difficult:
        fields["difficult"] = 1
    if (x1 + width, y1 + height) != (x2, y2):  # The subtraction was inexact.
        fields["corner"] = [x2, y2]
    return fields
