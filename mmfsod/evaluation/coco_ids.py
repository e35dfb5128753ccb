"""The `image_id` and `category_id` by which pycocotools joins predictions.json to its ground truth."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from mmfsod.data.records import LabelSet
from mmfsod.errors import UserError
from mmfsod.files import read_json


class CocoIds(NamedTuple):
    """Image ids by record name, and category ids by class name."""

    images: dict[str, int | str]
    categories: dict[str, int | str]


def assign_coco_ids(labels: LabelSet, classes: Sequence[str], label_files: Iterable[Path]) -> CocoIds:
    """Return the ids of the COCO file that `labels` came from or, without one, ids counted from 1.

    Args:
        labels: The evaluated images and their classes.
        classes: The model's classes. One that the labels lack gets an unused id.
        label_files: The files that `labels` may have come from, in any format.
    """
    ids = CocoIds({record.name: index for index, record in enumerate(labels.records, 1)}, {})
    json_files = (path for path in label_files if path.suffix.lower() == ".json" and path.is_file())
    # Smallest first, so that a large training file is rarely parsed.
    for path in sorted(json_files, key=lambda path: path.stat().st_size):
        try:
            if source_ids := _match_ids(read_json(path), labels):
                ids = source_ids
                break
        except UserError, OSError, LookupError, TypeError, ValueError:
            continue  # Not a COCO file.
    unused_ids = count(1 + max((key for key in ids.categories.values() if isinstance(key, int)), default=0))
    for name in (*labels.classes, *classes):
        if name not in ids.categories:
            ids.categories[name] = next(unused_ids)
    return ids


def _match_ids(content: dict[str, Any], labels: LabelSet) -> CocoIds | None:
    """Return the ids in `content` if it has all of the images, with their boxes.

    Names alone do not identify the file, because two subsets may each hold a 0001.jpg.
    """
    # PureWindowsPath splits at both kinds of slash.
    paths = [(PureWindowsPath(image["file_name"]).parts, image["id"]) for image in content["images"]]
    suffixes = [(parts[start:], image_id) for parts, image_id in paths for start in range(len(parts))]
    suffix_counts = Counter(suffix for suffix, _ in suffixes)
    id_by_suffix = {suffix: key for suffix, key in suffixes if suffix_counts[suffix] == 1} | dict(paths)
    image_ids = {}
    for record in labels.records:
        parts = PureWindowsPath(record.name).parts
        candidates = (parts[start:] for start in range(len(parts)))
        if (suffix := next(filter(id_by_suffix.__contains__, candidates), None)) is None:
            return None
        image_ids[record.name] = id_by_suffix[suffix]

    annotations = content["annotations"]
    top_left_points = {
        (str(entry["image_id"]), *(round(max(float(value), 0)) for value in entry["bbox"][:2]))
        for entry in annotations
        if entry.get("bbox")
    }
    matches = [
        (str(image_ids[record.name]), round(max(box.x1, 0)), round(max(box.y1, 0))) in top_left_points
        for record in labels.records
        for box in record.boxes
    ]
    if len(set(image_ids.values())) < len(image_ids) or 2 * sum(matches) <= len(matches):
        return None
    # Of two categories with one name, the one with annotations wins.
    used_ids = {entry["category_id"] for entry in annotations}
    categories = sorted(content["categories"], key=lambda category: category["id"] in used_ids)
    return CocoIds(image_ids, {str(category["name"]).strip(): category["id"] for category in categories})
