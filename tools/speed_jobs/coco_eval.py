"""Time COCO AP over 5,000 images against pycocotools, on repeated VOC labels and synthetic detections."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmfsod.data.records import Box, Detections, LabelSet, boxes_to_xyxy
from mmfsod.errors import UserError
from mmfsod.evaluation import evaluate
from speed_jobs.rows import Row
from speed_jobs.timing import Timer, time_variants
from speed_jobs.workload import Workload

IMAGE_COUNT, BOXES_PER_IMAGE, WARM_UP_IMAGE_COUNT = 5000, 100, 10
Scorer = Callable[[LabelSet, Sequence[Detections]], float]


def run_job(workload: Workload) -> Iterator[Row]:
    variants = {
        "baseline": partial(_time_evaluator, scorer=compute_pycocotools_ap, base=workload.base),
        "ours": partial(_time_evaluator, scorer=compute_mmfsod_ap, base=workload.base),
    }
    timings = time_variants(variants, workload.rounds)
    ap = {name: timing.result for name, timing in timings.items()}
    if abs(ap["ours"] - ap["baseline"]) > 1e-6:
        raise UserError(f"The evaluators disagree: {ap}. Report this with the faster-coco-eval version.")
    case = f"{BOXES_PER_IMAGE} boxes an image, {len(workload.base.classes)} classes"
    yield workload.make_row(case, timings, unit=f"{IMAGE_COUNT:,} images", device="cpu", AP=ap)


def _time_evaluator(timer: Timer, scorer: Scorer, base: LabelSet) -> float:
    full, warm_up = (make_test_set(base, count) for count in (IMAGE_COUNT, WARM_UP_IMAGE_COUNT))
    return timer.repeat(partial(scorer, *full), 1, warm_up=partial(scorer, *warm_up))


def make_test_set(base: LabelSet, image_count: int) -> tuple[LabelSet, list[Detections]]:
    """Repeat `base` to `image_count` images and sample detections by jittering the ground-truth boxes.

    Less jitter gives a higher score. A third of the detections keep the class; the rest get a random one.
    """
    rng, records, detections = np.random.default_rng(0), [], []
    for record in islice(cycle(base.records), image_count):
        records.append(record._replace(boxes=tuple(Box(box.label, *box.xyxy) for box in record.boxes)))
        gt_indices = rng.integers(len(record.boxes), size=BOXES_PER_IMAGE)
        boxes = boxes_to_xyxy(record.boxes)[gt_indices]
        labels = np.array([base.classes.index(box.label) for box in record.boxes])[gt_indices]
        noise = rng.uniform(-0.4, 0.4, boxes.shape) * rng.random((BOXES_PER_IMAGE, 1))
        sizes = boxes[:, 2:] - boxes[:, :2]
        boxes = boxes + noise * np.tile(sizes, 2)
        relabeled = rng.random(BOXES_PER_IMAGE) > 1 / 3
        labels[relabeled] = rng.integers(len(base.classes), size=relabeled.sum())
        scores = rng.random(BOXES_PER_IMAGE) * (1 - np.abs(noise).max(1))
        order = np.argsort(-scores)
        detections.append(Detections(boxes[order], scores[order], labels[order]))
    return LabelSet(base.classes, records), detections


def compute_mmfsod_ap(labels: LabelSet, detections: Sequence[Detections]) -> float:
    return evaluate(labels, detections, labels.classes, "coco")["AP"]


def compute_pycocotools_ap(labels: LabelSet, detections: Sequence[Detections]) -> float:
    annotations: list[dict[str, object]] = []
    for image, record in enumerate(labels.records):
        for box in record.boxes:
            width, height = box.x2 - box.x1, box.y2 - box.y1
            ids = dict(id=len(annotations) + 1, image_id=image, category_id=labels.classes.index(box.label))
            annotations.append(dict(ids, bbox=[*box.xyxy[:2], width, height], area=width * height, iscrowd=0))
    results = [
        dict(image_id=image, category_id=label, bbox=[x1, y1, x2 - x1, y2 - y1], score=score)
        for image, predicted in enumerate(detections)
        for (x1, y1, x2, y2), score, label in zip(*(field.tolist() for field in predicted), strict=True)
    ]
    images = [dict(id=index) for index in range(len(labels.records))]
    categories = [dict(id=index) for index in range(len(labels.classes))]
    ground_truth = COCO()
    ground_truth.dataset = dict(info={}, images=images, categories=categories, annotations=annotations)
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return 100 * float(evaluator.stats[0])
