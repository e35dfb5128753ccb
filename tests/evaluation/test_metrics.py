import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmfsod.data.records import Box, Detections, LabelSet, Record
from mmfsod.errors import UserError
from mmfsod.evaluation import evaluate, format_metrics, read_predictions, write_predictions
from mmfsod.evaluation.diagnosis import count_confusions
from mmfsod.evaluation.matching import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE, match_image

CLASSES = ("cat", "dog", "émeu")
SEEDS = st.integers(0, 10**6)


def make_record(*boxes, name="a.jpg"):
    return Record(name, None, 100, 100, boxes)


def make_detections(*rows):
    table = np.array(rows, np.float64).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))


def generate_scenes(seed, *flags):
    """Generate small integer boxes and coarse scores, so that ties and IoUs of exactly 0.5 are common."""
    rng = np.random.default_rng(seed)
    records, detections = [], []
    for index in range(8):
        boxes, rows = [], []
        for _ in range(rng.integers(index == 0, 6)):
            corner, label = rng.integers(0, 8, 2), rng.integers(3)
            xyxy = np.array([*corner, *(corner + rng.integers(3, 9, 2))], float)
            values = {flag: index > 0 and rng.random() < 0.25 for flag in flags}
            boxes.append(Box(CLASSES[label], *xyxy.tolist(), **values))
            for _ in range(rng.integers(index == 0, 4)):
                predicted_label = label if rng.random() < 0.8 else rng.integers(3)
                rows.append([*(xyxy + rng.integers(-1, 2, 4)), rng.integers(1, 9) / 8, predicted_label])
        records.append(make_record(*boxes, name=f"{index}.jpg"))
        detections.append(make_detections(*rows))
    return LabelSet(CLASSES, records), detections


def compute_devkit_ap(records, detections, label):
    """The VOC 2007 devkit's procedure, on its 1-based inclusive pixels, with COCO's rule for crowds."""

    def list_pixels(x1, y1, x2, y2):
        return {(x, y) for x in range(int(x1) + 1, int(x2) + 1) for y in range(int(y1) + 1, int(y2) + 1)}

    gt_boxes = [[b for b in r.boxes if b.label == CLASSES[label] and not b.crowd] for r in records]
    crowds = [[b for b in r.boxes if b.label == CLASSES[label] and b.crowd] for r in records]
    positives = sum(not b.difficult for boxes in gt_boxes for b in boxes)
    if not positives:
        return None
    ranked = [(s, i, b) for i, d in enumerate(detections) for b, s, c in zip(*d, strict=True) if c == label]
    matched, true_positives, false_positives, points = set(), 0, 0, []
    for _, image, box in sorted(ranked, key=lambda row: -row[0]):
        best, best_iou = None, 0.5
        for index, truth in enumerate(gt_boxes[image]):
            iou = len(list_pixels(*box) & list_pixels(*truth.xyxy)) / len(
                list_pixels(*box) | list_pixels(*truth.xyxy)
            )
            if iou > best_iou:
                best, best_iou = index, iou
        if best is not None and gt_boxes[image][best].difficult:
            continue
        if best is None or (image, best) in matched:
            if any(
                len(list_pixels(*box) & list_pixels(*b.xyxy)) >= len(list_pixels(*box)) / 2
                for b in crowds[image]
            ):
                continue
            false_positives += 1
        else:
            true_positives += 1
            matched.add((image, best))
        points.append((true_positives / positives, true_positives / (true_positives + false_positives)))
    return 100 * sum(max([p for r, p in points if r >= 0.1 * t], default=0) for t in range(11)) / 11


@given(SEEDS)
def test_evaluate_voc07_equals_devkit_reference(seed):
    labels, detections = generate_scenes(seed, "difficult", "crowd")
    metrics = evaluate(labels, detections, CLASSES, "voc07")
    for label, name in enumerate(CLASSES):
        assert metrics["per_class"][name]["AP50"] == pytest.approx(
            compute_devkit_ap(labels.records, detections, label)
        )


def compute_pycocotools_stats(truth, results, category_ids):
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.params.catIds = category_ids
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return [None if value < 0 else 100 * value for value in evaluator.stats[:3]]


@given(SEEDS)
def test_evaluate_coco_equals_pycocotools(seed):
    labels, detections = generate_scenes(seed, "crowd")
    boxes = [(i, b) for i, r in enumerate(labels.records) for b in r.boxes]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(len(labels.records))],
        "categories": [{"id": i} for i in range(3)],
        "annotations": [
            dict(id=n, image_id=i, category_id=CLASSES.index(b.label), iscrowd=int(b.crowd), area=50)
            | dict(bbox=[b.x1, b.y1, b.x2 - b.x1, b.y2 - b.y1])
            for n, (i, b) in enumerate(boxes, 1)
        ],
    }
    truth.createIndex()
    results = [
        dict(image_id=i, category_id=int(c), score=s, bbox=[b[0], b[1], b[2] - b[0], b[3] - b[1]])
        for i, d in enumerate(detections)
        for b, s, c in zip(*d, strict=True)
    ]
    metrics = evaluate(labels, detections, CLASSES, "coco", novel=["dog"])
    for prefix, ids in {"": [0, 1, 2], "n": [1], "b": [0, 2]}.items():
        actual = [metrics[prefix + key] for key in ("AP", "AP50", "AP75")]
        assert actual == pytest.approx(compute_pycocotools_stats(truth, results, ids))


def compute_reference_coco_ap(records, detections, label, threshold):
    """COCO's greedy matching as a loop, in which a difficult box can match any number of detections."""

    def compute_overlap(box, truth):
        return mask_utils.iou([convert_to_xywh(box)], [convert_to_xywh(truth.xyxy)], [truth.crowd])[0, 0]

    def convert_to_xywh(box):
        return [box[0], box[1], box[2] - box[0], box[3] - box[1]]

    gt_boxes = [[b for b in r.boxes if b.label == CLASSES[label]] for r in records]
    positive_count = sum(b.is_target for boxes in gt_boxes for b in boxes)
    if not positive_count:
        return None
    ranked = [(s, i, b) for i, d in enumerate(detections) for b, s, c in zip(*d, strict=True) if c == label]
    matched, points = set(), []
    for _, image, box in sorted(ranked, key=lambda row: -row[0]):
        overlaps = [(compute_overlap(box, truth), index) for index, truth in enumerate(gt_boxes[image])]
        candidates = [index for overlap, index in sorted(overlaps) if overlap >= threshold]
        if unmatched := [i for i in candidates if gt_boxes[image][i].is_target and (image, i) not in matched]:
            matched.add((image, unmatched[-1]))
        elif any(not gt_boxes[image][index].is_target for index in candidates):
            continue
        points.append((len(matched) / positive_count, len(matched) / (len(points) + 1)))
    levels = np.linspace(0, 1, 101)
    return 100 * np.mean([max([p for r, p in points if r >= level], default=0) for level in levels])


@given(SEEDS)
def test_evaluate_coco_with_difficult_and_crowd_boxes_equals_reference(seed):
    labels, detections = generate_scenes(seed, "difficult", "crowd")
    per_class = evaluate(labels, detections, CLASSES, "coco")["per_class"]
    for label, name in enumerate(CLASSES):
        for measure, threshold in [("AP50", 0.5), ("AP75", 0.75)]:
            expected = compute_reference_coco_ap(labels.records, detections, label, threshold)
            assert per_class[name][measure] == pytest.approx(expected)


def test_count_confusions_detection_inside_crowd_of_its_class_is_not_counted():
    image = make_record(Box("cat", 20, 20, 90, 90, crowd=True))
    detections = make_detections([30, 30, 40, 40, 0.9, 0], [30, 30, 40, 40, 0.8, 1])
    assert count_confusions([image], [detections], CLASSES, 0.5) == [
        dict(labelled=None, predicted="dog", count=1)
    ]


def test_evaluate_coco_limits_detections_to_100_per_class_and_image():
    labels = LabelSet(CLASSES, [make_record(Box("cat", 0, 0, 9, 9))])
    for false_positives, expected in [(99, 1.0), (100, 0.0)]:
        detections = make_detections(*[[50, 50, 60, 60, 0.9, 0]] * false_positives, [0, 0, 9, 9, 0.1, 0])
        assert evaluate(labels, [detections], CLASSES, "coco")["AP"] == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["voc07", "coco"])
class TestBothMetrics:
    def test_evaluate_difficult_box_is_ignored(self, metric):
        labels = LabelSet(CLASSES, [make_record(Box("cat", 0, 0, 9, 9), Box("cat", 20, 20, 60, 60, True))])
        true_positive, on_difficult, inside = (
            [0, 0, 9, 9, 0.5, 0],
            [20, 20, 60, 60, 0.9, 0],
            [21, 21, 25, 25, 0.9, 0],
        )
        for rows, expected in [
            ([true_positive], 100),
            ([on_difficult, true_positive], 100),
            ([inside, true_positive], 50),
        ]:
            assert evaluate(labels, [make_detections(*rows)], CLASSES, metric)["AP50"] == pytest.approx(
                expected
            )

    @pytest.mark.parametrize(
        ("flag", "box", "expected"),
        [
            ("crowd", [30, 30, 40, 40], 100),
            ("crowd", [55, 30, 75, 40], 100 / 3),
            ("difficult", [20, 20, 60, 59], 100),
        ],
    )
    def test_evaluate_repeated_detections_on_ignored_box_are_ignored(self, metric, flag, box, expected):
        image = make_record(Box("cat", 0, 0, 9, 9), Box("cat", 20, 20, 60, 60, **{flag: True}))
        detections = make_detections([*box, 0.9, 0], [*box, 0.8, 0], [0, 0, 9, 9, 0.5, 0])
        metrics = evaluate(LabelSet(CLASSES, [image]), [detections], CLASSES, metric)
        assert metrics["AP50"] == pytest.approx(expected)

    def test_evaluate_matches_classes_by_name_and_absent_class_is_none(self, metric):
        labels = LabelSet(CLASSES, [make_record(Box("cat", 0, 0, 9, 9), Box("dog", 20, 20, 60, 60))])
        metrics = evaluate(
            labels, [make_detections([0, 0, 9, 9, 0.5, 1])], ["yak", "cat"], metric, novel=["yak"]
        )
        assert (metrics["AP50"], metrics["bAP50"], metrics["nAP50"]) == pytest.approx((100, 100, None))
        assert metrics["per_class"]["yak"]["AP50"] is None
        assert metrics["not_in_model"] == ["dog"]
        table = format_metrics(json.loads(json.dumps(metrics, allow_nan=False)))
        assert "yak (novel)" in table and "100.0" in table and "not scored: dog" in table

    def test_evaluate_no_detections_gives_zero(self, metric):
        labels = LabelSet(CLASSES, [make_record(Box("cat", 0, 0, 9, 9)), make_record(name="b.jpg")])
        assert evaluate(labels, [make_detections(), make_detections()], CLASSES, metric)["AP50"] == 0

    def test_evaluate_disjoint_classes_or_nan_scores_are_rejected(self, metric):
        labels = LabelSet(CLASSES, [make_record(Box("cat", 0, 0, 9, 9))])
        with pytest.raises(UserError, match="no box of the model's classes"):
            evaluate(labels, [make_detections()], ["yak"], metric)
        with pytest.raises(UserError, match="not finite"):
            evaluate(labels, [make_detections([0, 0, 9, 9, np.nan, 0])], CLASSES, metric)


def test_match_image_distinguishes_duplicates_from_background():
    image = make_record(Box("cat", 0, 0, 9, 9), Box("cat", 20, 20, 60, 60, True))
    rows = [0, 0, 9, 9, 0.2, 0], [0, 0, 9, 8, 0.9, 0], [20, 20, 60, 60, 0.5, 0], [0, 0, 9, 9, 0.9, 1]
    matches = match_image(image, make_detections(*rows), CLASSES)
    assert matches.outcomes.tolist() == [FALSE_POSITIVE, TRUE_POSITIVE, IGNORED, FALSE_POSITIVE]
    assert matches.box_indices.tolist() == [0, 0, 1, -1]


@given(seed=SEEDS)
def test_predictions_round_trip_is_exact(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    records = [make_record(name=f'"{n}" é.jpg') for n in range(4)]
    written = [
        Detections(
            np.sort(rng.random((n, 4), np.float32) * 999),
            -np.sort(-rng.random(n, np.float32)),
            rng.integers(3, size=n),
        )
        for n in rng.integers(0, 3, 4)
    ]
    path = tmp_path_factory.getbasetemp() / "predictions.json"
    write_predictions(path, (r.name for r in records), iter(written), CLASSES)
    for actual, expected in zip(read_predictions(path, records, CLASSES), written, strict=True):
        assert all(np.array_equal(a, b) for a, b in zip(actual, expected, strict=True))


def test_write_predictions_gives_documented_format(tmp_path):
    path = tmp_path / "predictions.json"
    write_predictions(path, ["a.jpg"], [make_detections([1, 2, 4, 8, 0.5, 1])], CLASSES)
    expected = [{"file_name": "a.jpg", "category": "dog", "bbox": [1, 2, 3, 6], "score": 0.5}]
    assert json.loads(path.read_text()) == expected
    with pytest.raises(UserError, match=r"a\.jpg"):
        read_predictions(path, [make_record(name="b.jpg")], CLASSES)
