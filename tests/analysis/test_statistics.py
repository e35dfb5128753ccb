import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.analysis.figures.proposals import collect_offsets
from mmfsod.analysis.probes import ProbeResult, compute_grad_cam, sample_records
from mmfsod.analysis.statistics import (
    Negatives,
    compute_kernel_width,
    compute_mmd,
    estimate_null_mmd,
    match_potential_anchors,
)
from mmfsod.data.records import Box, Record


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 6))
def test_compute_mmd_random_points_match_reference_loop(seed, n, m):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(size=(n, 4)), rng.normal(size=(m, 4))
    weighted = [(point, 1 / n) for point in first] + [(point, -1 / m) for point in second]
    squared = sum(v * w * math.exp(-(math.dist(p, q) ** 2) / 8) for p, v in weighted for q, w in weighted)
    assert compute_mmd(first, second, width=2) == pytest.approx(math.sqrt(squared))
    assert compute_mmd(first, first, width=2) == pytest.approx(0, abs=1e-7)


def test_compute_mmd_two_gaussians_match_closed_form():
    rng = np.random.default_rng(0)
    expected = math.sqrt(2 / math.sqrt(3) * (1 - math.exp(-4 / 6)))  # unit variances and width, means 2 apart
    assert compute_mmd(rng.normal(0, 1, (5000, 1)), rng.normal(2, 1, (5000, 1)), 1) == pytest.approx(
        expected, abs=0.03
    )


def test_estimate_null_mmd_larger_or_clustered_subsets_change_estimate():
    points = np.random.default_rng(0).normal(size=(600, 4))
    assert 0 < estimate_null_mmd(points, 1000, 2) < estimate_null_mmd(points, 10, 2)
    assert estimate_null_mmd(np.repeat([[0.0], [99.0]], 5, axis=0), 5, 1) == pytest.approx(math.sqrt(2))


def test_compute_kernel_width_any_points_gives_positive_median():
    assert compute_kernel_width(np.array([[0.0], [1], [4]])) == 3
    assert compute_kernel_width(np.zeros((5, 4))) > 0


def test_match_potential_anchors_mixed_overlaps_count_anchors_and_objects():
    def make_negatives(confidence, overlaps):
        return Negatives(None, None, np.array(confidence), None, np.array(overlaps))

    images = [
        make_negatives([0.9, 0.8, 0.8, 0.75], [[0.6, 0], [0.5, 0], [0, 0.4], [0, 0.9]]),
        make_negatives([0.99], np.empty((1, 0))),
        make_negatives([], np.empty((0, 2))),
    ]
    metrics = match_potential_anchors(images, threshold=0.75, min_iou=0.5)
    assert (metrics.precision, metrics.recall) == (2 / 4, 1 / 4)
    assert match_potential_anchors(images, 0.75, 0.3) == (4, 3, 4, 2)
    assert math.isnan(match_potential_anchors(images, 1, 0.5).precision)


def test_compute_grad_cam_linear_score_gives_scaled_positive_part():
    features = torch.tensor([[[[4.0, 2, 0]], [[0, 1, 3]]]], requires_grad=True)
    assert compute_grad_cam(features, features[0, 0].sum() - features[0, 1].sum()).tolist() == [[1, 0.25, 0]]
    assert compute_grad_cam(features, -features.sum()).tolist() == [[0, 0, 0]]


def test_collect_offsets_class_filter_selects_by_gt_label():
    gt_boxes = [Box(label, 0, 0, 1, 1) for label in ("cat", "dog", "dog")]
    result = ProbeResult(gt_boxes, None, np.arange(12.0).reshape(3, 4), np.array([1, 0, 1]), None)
    empty = ProbeResult([], None, np.empty((0, 4)), np.empty(0, int), None)
    dogs = collect_offsets([result, empty], lambda name: name == "dog")
    assert (dogs.values[:, 0].tolist(), dogs.gt_count, dogs.matched_count) == ([0, 8], 2, 1)


def test_sample_records_count_or_time_limit_stops_early():
    records = [Record(str(number), Path(), 1, 1) for number in range(50)]
    sample = list(sample_records(records, 10, math.inf, ""))
    assert len(set(sample)) == 10 and sample != records[:10]
    assert list(sample_records(records, 10, -1, "")) == sample[:1]
