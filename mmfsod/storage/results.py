"""The files of an evaluation, which callers write into a staging directory."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmfsod.data.formats.coco import write_coco_json
from mmfsod.data.records import Detections, LabelSet, Record
from mmfsod.evaluation import write_predictions
from mmfsod.evaluation.coco_ids import CocoIds
from mmfsod.files import read_json, write_json
from mmfsod.ownership import is_modified
from mmfsod.storage.filenames import METRICS_FILE, PREDICTIONS_FILE, TEST_LABELS_FILE

logger = logging.getLogger(__name__)


def write_scores(
    directory: Path,
    records: Sequence[Record],
    detections: Sequence[Detections],
    metrics: dict[str, Any],
    coco_ids: CocoIds,
) -> None:
    """Write predictions.json and metrics.json into `directory`."""
    names, classes = (record.name for record in records), list(metrics["per_class"])
    write_predictions(directory / PREDICTIONS_FILE, names, detections, classes, coco_ids)
    write_json(directory / METRICS_FILE, metrics)


def write_test_labels(directory: Path, labels: LabelSet, coco_ids: CocoIds) -> None:
    """Write test_labels.json into `directory`, with the ids that predictions.json uses."""
    path = directory / TEST_LABELS_FILE
    write_coco_json(path, labels)
    content = read_json(path)
    image_ids = {image["id"]: coco_ids.images[image["file_name"]] for image in content["images"]}
    category_ids = {entry["id"]: coco_ids.categories[entry["name"]] for entry in content["categories"]}
    for section, key, new_ids in (
        ("images", "id", image_ids),
        ("categories", "id", category_ids),
        ("annotations", "image_id", image_ids),
        ("annotations", "category_id", category_ids),
    ):
        for entry in content[section]:
            entry[key] = new_ids[entry[key]]
    write_json(path, content, indent=None)


def warn_if_modified(path: Path) -> None:
    """Log a warning if a stored file that is about to be read differs from its recorded checksum."""
    if is_modified(path):
        logger.warning("Warning: %s was edited or damaged after mmfsod wrote it, and is read as it is.", path)
