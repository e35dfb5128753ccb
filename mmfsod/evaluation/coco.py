"""COCO's AP for each class, through faster-coco-eval's compiled evaluator."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmfsod.data.records import Box, Detections, Record, boxes_to_xyxy
from mmfsod.evaluation.matching import pairwise_iou
from mmfsod.evaluation.predictions import boxes_to_xywh

IOU_50, IOU_75 = 0, 5  # Indices into the IoU thresholds 0.50, 0.55, ..., 0.95
MAX_DETECTIONS = 100  # COCO's limit, for each class in each image.


def choose_max_detections(records: Sequence[Record]) -> int:
    """Return COCO's limit or, if it is higher, twice the largest number of one class's boxes in one image."""
    counts = Counter((record.name, box.label) for record in records for box in record.boxes)
    return max(MAX_DETECTIONS, 2 * max(counts.values(), default=0))


def compute_coco_ap(
    records: Sequence[Record],
    detections: Sequence[Detections],
    classes: Sequence[str],
    max_detections: int = MAX_DETECTIONS,
) -> dict[str, dict[str, float]]:
    """Return AP, AP50 and AP75, from 0 to 1, by class name. Classes without ground truth are omitted."""
    from faster_coco_eval import COCO, COCOeval_faster  # Slow to import, and VOC does not need it.

    def build_index(annotations: list[dict[str, Any]]) -> COCO:
        for annotation_id, annotation in enumerate(annotations, start=1):
            annotation["id"] = annotation_id
        images = [{"id": index} for index in range(len(records))]
        categories = [{"id": index} for index in range(len(classes))]
        return COCO({"images": images, "categories": categories, "annotations": annotations})

    ground_truth = build_index(_build_gt_annotations(records, detections, classes))
    evaluator = COCOeval_faster(ground_truth, build_index(_build_detection_annotations(detections)), "bbox")
    # AP by object size and by detection limit costs twelve times as much, and is not reported.
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1]], ["all"]
    evaluator.params.maxDets = [max_detections]
    evaluator.evaluate()
    evaluator.accumulate()
    by_threshold = np.asarray(evaluator.eval["precision"])[:, :, :, 0, 0].mean(axis=1)
    return {
        name: {"AP": float(ap.mean()), "AP50": float(ap[IOU_50]), "AP75": float(ap[IOU_75])}
        for name, ap in zip(classes, by_threshold.T, strict=True)
        if ap[0] >= 0
    }


def _build_gt_annotations(
    records: Sequence[Record], detections: Sequence[Detections], classes: Sequence[str]
) -> list[dict[str, Any]]:
    """COCO has no difficult flag, so a difficult box gets an `area` outside the evaluated range.

    An ignored box matches only one detection, so it is repeated for each detection that overlaps it.
    """
    label_by_name = {name: index for index, name in enumerate(classes)}
    return [
        {
            "image_id": image_id,
            "category_id": label_by_name[box.label],
            "bbox": [box.x1, box.y1, box.x2 - box.x1, box.y2 - box.y1],
            "area": 2.0 if box.difficult else 1.0,
            "iscrowd": int(box.crowd),
        }
        for image_id, record in enumerate(records)
        for box in record.boxes
        if box.label in label_by_name
        for _ in range(_count_copies(box, label_by_name[box.label], detections[image_id]))
    ]


def _count_copies(box: Box, label: int, detections: Detections) -> int:
    if box.crowd or not box.difficult:
        return 1
    iou = pairwise_iou(detections.boxes[detections.labels == label], boxes_to_xyxy([box]))
    return int(np.count_nonzero(iou))


def _build_detection_annotations(detections: Sequence[Detections]) -> list[dict[str, Any]]:
    return [
        {"image_id": image_id, "category_id": label, "bbox": bbox, "area": 1.0, "score": score}
        for image_id, (boxes, scores, labels) in enumerate(detections)
        for bbox, score, label in zip(boxes_to_xywh(boxes), scores.tolist(), labels.tolist(), strict=True)
    ]
