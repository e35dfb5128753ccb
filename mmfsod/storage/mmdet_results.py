"""Detections as the pickle that MMDetection's `test.py --out` writes. mmfsod never reads it."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import torch

from mmfsod.data.records import Detections, Record, boxes_to_xyxy
from mmfsod.errors import UserError
from mmfsod.files import atomic_path
from mmfsod.ownership import is_modified, read_manifest
from mmfsod.staging import record_checksum


def validate_pickle_path(path: Path) -> None:
    """Raise `UserError` if `path` exists, unless it is an unchanged result of `write_results_pickle`."""
    if path.exists() and (path.is_dir() or path.name not in read_manifest(path.parent) or is_modified(path)):
        raise UserError(f"{path} exists, and is not from mmfsod. Move it, or give another --out.")


def write_results_pickle(
    path: Path, records: Sequence[Record], detections: Sequence[Detections], classes: Sequence[str]
) -> None:
    """Write a list with one dict per image. `img_id` is its index, and labels index `classes`."""
    results = []
    for index, (record, (boxes, scores, labels)) in enumerate(zip(records, detections, strict=True)):
        gt_boxes = [box for box in record.boxes if box.is_target and box.label in classes]
        results.append(
            {
                "img_id": index,
                "img_path": str(record.path),
                "ori_shape": (record.height, record.width),
                "pred_instances": {
                    "bboxes": torch.tensor(boxes),
                    "scores": torch.tensor(scores),
                    "labels": torch.tensor(labels),
                },
                "gt_instances": {
                    "bboxes": torch.tensor(boxes_to_xyxy(gt_boxes), dtype=torch.float32),
                    "labels": torch.tensor([classes.index(box.label) for box in gt_boxes], dtype=torch.long),
                },
            }
        )
    with atomic_path(path) as partial_path:
        partial_path.write_bytes(pickle.dumps(results))
    record_checksum(path)
