"""Conversion of records to the image tensors and `DetDataSample`s that the detector takes."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.utils.data import Dataset

from mmfsod.data.images import measure_value_ranges, read_image
from mmfsod.data.pipeline import Pipeline
from mmfsod.data.records import LabelSet, Record, boxes_to_xyxy
from mmfsod.data.transforms import ResizeTo
from mmfsod.data.value_ranges import ValueRanges
from mmfsod.errors import UserError


class Example(NamedTuple):
    """A (3, H, W) RGB image in 0 to 255, and its metadata and ground truth."""

    image: Tensor
    sample: DetDataSample


class SampleIndex(NamedTuple):
    """The index of a record, and the seed of its random transforms."""

    record: int
    seed: int


def build_inference_example(image: np.ndarray, size: Mapping[str, Any]) -> Example:
    """Resize an (H, W, 3) RGB array to `size`, a model's `test_size`, and wrap it as an `Example`."""
    return _pack_example(ResizeTo(**size)({"img": image, "ori_shape": image.shape[:2]}))


class TrainingSet(Dataset[Example]):
    """Training examples, indexed by `SampleIndex` so that they depend on neither load order nor worker.

    Args:
        labels: The images and their boxes. Crowd boxes are dropped.
        pipeline: Configs of MMDetection transforms. Their input also has the key `dataset`, this object.
        use_difficult: Whether to keep difficult boxes.
    """

    def __init__(
        self, labels: LabelSet, pipeline: Sequence[dict[str, Any]], use_difficult: bool = True
    ) -> None:
        self.records = [
            r._replace(boxes=tuple(b for b in r.boxes if not b.crowd and (use_difficult or not b.difficult)))
            for r in labels.records
        ]
        self.label_by_name = {name: label for label, name in enumerate(labels.classes)}
        self.metainfo = {"classes": labels.classes}  # For mmengine's hooks.
        self.pipeline = Pipeline(pipeline, self._load_record, len(self.records))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Transforms such as `Mosaic` copy their input, which refers to this object.

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: SampleIndex) -> Example:
        np.random.seed(index.seed)
        random.seed(index.seed)
        torch.default_generator.manual_seed(index.seed)
        return _pack_example(self.pipeline(index.record))

    def _load_record(self, index: int) -> dict[str, Any]:
        record = self.records[index]
        image = read_record_image(record)
        return {
            "img": image,
            "img_shape": image.shape[:2],
            "ori_shape": image.shape[:2],
            "gt_bboxes": boxes_to_xyxy(record.boxes).astype(np.float32),
            "gt_bboxes_labels": np.array([self.label_by_name[box.label] for box in record.boxes], np.int64),
            "gt_ignore_flags": np.zeros(len(record.boxes), bool),
            "dataset": self,
        }


def attach_value_ranges(records: list[Record], stored: ValueRanges | None) -> list[Record]:
    """Return `records` with one scaling for all: a model's `stored` ranges, or else measured ones."""
    value_ranges = measure_value_ranges((record.path for record in records), stored)
    return [record._replace(value_ranges=value_ranges) for record in records] if value_ranges else records


def read_record_image(record: Record) -> np.ndarray:
    """Return the (H, W, 3) RGB image of `record`. Raises `UserError` if its labels have another size."""
    image = read_image(record.path, record.value_ranges)
    if record.width and image.shape[:2] != (record.height, record.width):
        raise UserError(
            f"{record.path} is {image.shape[1]} x {image.shape[0]}, but its labels are for "
            f"{record.width} x {record.height}. Restore the image, or label it again."
        )
    return image


def _pack_example(results: dict[str, Any]) -> Example:
    """Convert a pipeline's output. Tensors that a transform put under `extras` are added to the sample."""
    keys = ("ori_shape", "img_shape", "scale_factor", "flip")
    sample = DetDataSample(metainfo={key: results[key] for key in keys if key in results})
    sample.set_data(results.get("extras", {}))
    if "gt_bboxes" in results:
        boxes = getattr(results["gt_bboxes"], "tensor", results["gt_bboxes"])  # Of a `HorizontalBoxes`.
        boxes = torch.as_tensor(boxes, dtype=torch.float32)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        labels = torch.as_tensor(results["gt_bboxes_labels"])
        sample.gt_instances = InstanceData(bboxes=boxes[has_area], labels=labels[has_area])
    return Example(torch.from_numpy(np.ascontiguousarray(results["img"])).permute(2, 0, 1), sample)
