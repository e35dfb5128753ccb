from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.analysis.error_analysis import (
    bin_by_iou,
    classify_detections,
    classify_gt_boxes,
    find_matched_indices,
    select_top_detections,
)
from mmfsod.data.records import Box, Detections, Record

CLASSES = ["cat", "dog"]


def make_record(*boxes):
    return Record("a.jpg", Path("a.jpg"), 1000, 100, boxes)


def make_box(label, x, **flags):
    return Box(label, x, 0, x + 10, 10, **flags)


def make_detections(*rows):
    """Build detections of 10 x 10 squares from (label, x, score) rows."""
    boxes = np.array([(x, 0, x + 10, 10) for _, x, _ in rows], float).reshape(-1, 4)
    return Detections(
        boxes, np.array([r[2] for r in rows]), np.array([CLASSES.index(r[0]) for r in rows], int)
    )


def test_classify_detections_mixed_errors_get_each_type():
    record = make_record(make_box("cat", 0), make_box("dog", 100), make_box("cat", 200, difficult=True))
    detections = make_detections(
        ("cat", 0, 0.9),
        ("cat", 1, 0.8),
        ("dog", 105, 0.7),
        ("cat", 100, 0.6),
        ("cat", 200, 0.5),
        ("dog", 109, 0.4),
    )
    outcomes = classify_detections(record, detections, CLASSES)
    assert [v.error_type for v in outcomes] == [
        "correct",
        "localisation",
        "localisation",
        "confusion",
        "background",
    ]
    assert [v.iou for v in outcomes] == pytest.approx([1, 9 / 11, 1 / 3, 1, 0])
    assert [v.closest and v.closest.label for v in outcomes] == ["cat", "cat", "dog", "dog", None]


def test_classify_detections_closer_box_of_other_class_stays_correct():
    (outcome,) = classify_detections(
        make_record(make_box("dog", 0), make_box("cat", 1)), make_detections(("cat", 0, 1)), CLASSES
    )
    assert (outcome.error_type, outcome.closest.label) == ("correct", "cat")


def test_classify_gt_boxes_mixed_errors_get_each_type():
    cats = [make_box("cat", x) for x in (0, 100, 200, 300, 400)]
    record = make_record(*cats, make_box("cat", 500, difficult=True), make_box("unknown", 600))
    detections = make_detections(("cat", 0, 0.9), ("dog", 200, 0.8), ("cat", 305, 0.7))
    proposals = make_detections(*(("cat", x, 1) for x in (105, 200, 300, 400))).boxes
    error_types = [
        outcome.error_type for outcome in classify_gt_boxes(record, detections, CLASSES, proposals)
    ]
    assert error_types == ["correct", "missed proposal", "confusion", "localisation", "low score"]
    assert classify_gt_boxes(record, detections, CLASSES, None)[1].error_type == "low score"
    assert classify_gt_boxes(record, detections, CLASSES, np.empty((0, 4)))[4].error_type == "missed proposal"
    assert find_matched_indices(record, detections, CLASSES) == {0}


def test_classification_empty_inputs_give_background_or_low_score():
    assert [
        v.error_type for v in classify_detections(make_record(), make_detections(("cat", 0, 1)), CLASSES)
    ] == ["background"]
    assert classify_detections(make_record(make_box("cat", 0)), make_detections(), CLASSES) == []
    assert [
        f.error_type
        for f in classify_gt_boxes(make_record(make_box("cat", 0)), make_detections(), CLASSES, None)
    ] == ["low score"]


def test_select_top_detections_per_class_keeps_gt_count():
    records = [
        make_record(make_box("cat", 0)),
        make_record(make_box("cat", 0), make_box("cat", 50, difficult=True)),
    ]
    detections = [
        make_detections(("dog", 0, 0.9), ("cat", 0, 0.03), ("cat", 20, 0.01)),
        make_detections(("cat", 90, 0.02)),
    ]
    assert [top.scores.tolist() for top in select_top_detections(records, detections, CLASSES)] == [
        [0.03],
        [0.02],
    ]


def test_bin_by_iou_mixed_classes_gives_counts_and_precision():
    record = make_record(make_box("cat", 0))
    detections = make_detections(
        ("cat", 0, 0.9), ("dog", 0, 0.8), ("dog", 1, 0.7), ("cat", 1, 0.6), ("dog", 5, 0.5)
    )
    counts, precision = bin_by_iou(
        classify_detections(record, detections, CLASSES), np.array([0.1, 0.5, 0.7, 1])
    )
    assert counts.tolist() == [1, 0, 4]
    np.testing.assert_equal(precision, [0, np.nan, 0.5])


box_specs = st.tuples(st.sampled_from(CLASSES), st.integers(0, 40))


@given(st.lists(box_specs, max_size=6), st.lists(box_specs, max_size=8))
def test_classification_random_boxes_agree_on_true_positive_count(gt_specs, detection_specs):
    record = make_record(*(make_box(*spec) for spec in gt_specs))
    detections = make_detections(*((*spec, 1 / (rank + 1)) for rank, spec in enumerate(detection_specs)))
    outcomes, gt_outcomes = (
        classify_detections(record, detections, CLASSES),
        classify_gt_boxes(record, detections, CLASSES, None),
    )
    assert (len(outcomes), len(gt_outcomes)) == (len(detection_specs), len(gt_specs))
    assert sum(v.error_type == "correct" for v in outcomes) == sum(
        f.error_type == "correct" for f in gt_outcomes
    )
