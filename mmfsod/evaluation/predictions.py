"""predictions.json: a list of {"file_name", "category", "bbox" [x, y, w, h], "score"}, not rounded.

With labels, each entry also has the "image_id" and "category_id" that pycocotools' `loadRes` needs.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mmfsod.data.records import Detections, Record
from mmfsod.errors import UserError
from mmfsod.evaluation.coco_ids import CocoIds
from mmfsod.files import atomic_path, read_json


def boxes_to_xywh(boxes: np.ndarray) -> list[list[float]]:
    """Convert (N, 4) xyxy boxes to [x, y, w, h] in float64, so that x + w restores a float32 x2 exactly."""
    xywh = np.array(boxes, np.float64).reshape(-1, 4)
    xywh[:, 2:] -= xywh[:, :2]
    return xywh.tolist()


def write_predictions(
    path: Path,
    names: Iterable[str],
    detections: Iterable[Detections],
    classes: Sequence[str],
    coco_ids: CocoIds | None = None,
) -> None:
    """Write predictions.json incrementally, one image per line.

    Args:
        path: The output file.
        names: The name of each image.
        detections: The detections of each image. A generator is consumed lazily.
        classes: The class names that the labels index.
        coco_ids: The ids to add to each entry, if any.
    """
    with atomic_path(path) as partial_path, partial_path.open("w", encoding="utf-8") as file:
        file.write("[")
        separator = "\n"
        for name, (boxes, scores, labels) in zip(names, detections, strict=True):
            rows = zip(labels.tolist(), boxes_to_xywh(boxes), scores.tolist(), strict=True)
            entries = [
                {"file_name": name, "category": classes[label], "bbox": bbox, "score": score}
                for label, bbox, score in rows
            ]
            if coco_ids:
                for entry in entries:
                    entry["image_id"] = coco_ids.images[name]
                    entry["category_id"] = coco_ids.categories[entry["category"]]
            if entries:
                file.write(separator + json.dumps(entries, separators=(",", ":"), allow_nan=False)[1:-1])
                separator = ",\n"
        file.write("\n]\n")


def read_predictions(path: Path, records: Sequence[Record], classes: Sequence[str]) -> list[Detections]:
    """Read predictions.json. Raises `UserError` for an image or class outside `records` or `classes`.

    Returns:
        The detections of each record, in order of descending score.
    """
    rows: dict[str, list[tuple[float, ...]]] = {record.name: [] for record in records}
    label_by_name = {name: index for index, name in enumerate(classes)}
    try:
        for entry in read_json(path):
            x, y, width, height = entry["bbox"]
            row = (x, y, x + width, y + height, entry["score"], label_by_name[entry["category"]])
            rows[entry["file_name"]].append(row)
        tables = [np.array(rows[record.name], np.float64).reshape(-1, 6) for record in records]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} holds no predictions for these images and classes ({error!r}). Test the model again."
        ) from error
    tables = [table[np.argsort(-table[:, 4], kind="stable")] for table in tables]
    return [Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64)) for table in tables]
