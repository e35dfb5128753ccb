"""The matcher and its losses, against reference loops and cases with a known answer."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from mmfsod.errors import UserError
from mmfsod.models.losses.dense import compute_dense_losses, select_central_locations
from mmfsod.models.roi_heads.prototype.matcher import (
    Candidates,
    LocationFeatures,
    PrototypeMatcher,
    compute_similarity_maps,
)
from mmfsod.models.roi_heads.prototype.prototypes import ClassPrototypes
from mmfsod.models.structures import FeatureMaps, Targets
from mmfsod.ops.boxes import iou

SIDE, STRIDE, CHANNELS = 10, 4, 24
CENTERS = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).flip(1) + 0.5


def build_axis_prototypes(counts):
    prototypes = ClassPrototypes(CHANNELS, len(counts), 0, 1)
    prototypes.class_means.copy_(torch.eye(CHANNELS)[: len(counts)])
    prototypes.class_counts.copy_(torch.tensor(counts))
    return prototypes


def build_maps(*images):
    """Each image lists (label, x1, y1, x2, y2) in locations. An object's features lie on its class's axis."""
    maps = 0.1 * torch.randn(len(images), CHANNELS, SIDE, SIDE)
    for map_, objects in zip(maps, images, strict=True):
        for label, x1, y1, x2, y2 in objects:
            map_[label, y1:y2, x1:x2] += 1
    return FeatureMaps((), maps, torch.full((len(images), 2), float(SIDE * STRIDE)))


@given(st.floats(0, 9), st.floats(0, 9), st.floats(0.5, 9), st.floats(0.5, 9))
def test_central_locations_any_box_includes_nearest_center(x, y, width, height):
    box = torch.tensor([x, y, min(x + width, SIDE), min(y + height, SIDE)])
    selected = select_central_locations(CENTERS, box, torch.tensor(True))
    assert selected[(CENTERS - (box[:2] + box[2:]) / 2).abs().amax(1) < 0.49].all() and selected.any()
    assert (CENTERS[selected] > box[:2] - 0.31).all() and (CENTERS[selected] < box[2:] + 0.31).all()


def test_central_locations_large_box_selects_nine():
    selected = select_central_locations(CENTERS, torch.tensor([1.0, 2, 8, 9]), torch.tensor(True))
    assert CENTERS[selected].tolist() == [[x, y] for y in (4.5, 5.5, 6.5) for x in (3.5, 4.5, 5.5)]


def test_dense_losses_match_manual_computation():
    """Four locations: on the queried object, on an object of another class, on nothing, and on padding."""
    centers, logits = CENTERS[[0, 3, 6, 9]], torch.tensor([[0.3, -1.0, 2.0, 9.0]])
    boxes = torch.tensor([0.0, 0, 1, 2]).expand(1, 4, 4)
    objects, is_queried = torch.tensor([[[0.0, 0, 1, 1], [3, 0, 4, 1]]]), torch.tensor([[True, False]])
    inside_image = torch.tensor([[True, True, True, False]])
    expected = sum(
        -(target * math.log(p) + (1 - target) * math.log(1 - p)) * (p - target) ** 2
        for p, target in zip(expit([0.3, -1, 2]), [0.5, 0, 0], strict=True)
    )
    losses = compute_dense_losses(logits, boxes, inside_image, centers, objects, is_queried)
    assert [float(loss) for loss in losses] == pytest.approx([expected, 0.5 * 0.5], rel=1e-5)


@given(st.integers(0, 2**31))
def test_similarity_maps_match_numpy(seed):
    random = np.random.default_rng(seed)
    features, classes = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in random.normal(size=(2, 5, 7)))
    similarity = features @ classes.T
    class_similarity, max_other_similarity = (
        similarity[:, 3],
        np.delete(similarity, 3, axis=1).max(1).clip(min=0),
    )
    local_prototype = softmax(20 * class_similarity) @ features
    local = features @ local_prototype / np.linalg.norm(local_prototype)
    relative = [2 * values / max(values.max(), 0.05) for values in (class_similarity, local)]
    expected = np.stack(
        [
            4 * class_similarity,
            4 * max_other_similarity,
            4 * local,
            *relative,
            expit(20 * (class_similarity - max_other_similarity)),
        ],
        axis=1,
    )

    batch = [torch.tensor(values, dtype=torch.float32)[None] for values in (features, similarity)]
    actual = compute_similarity_maps(
        LocationFeatures(*batch, torch.ones(1, 5, dtype=torch.bool), None, None), torch.tensor([[3]])
    )
    np.testing.assert_allclose(actual[0, 0], expected, atol=1e-3)


def test_matcher_search_selects_most_similar_few_shot_class():
    torch.manual_seed(0)
    maps = build_maps([(0, 0, 0, 5, 5), (2, 5, 5, 9, 9)], [(3, 1, 1, 4, 4)])
    actual = PrototypeMatcher(CHANNELS, STRIDE, queries=1).search(
        maps, build_axis_prototypes([51, 50, 1, 10])
    )
    assert actual.labels.tolist() == [[2], [3]]


@pytest.mark.parametrize("setting", [dict(queries=0), dict(proposals=-1), dict(weight=1.5)])
def test_matcher_invalid_settings_raise(setting):
    with pytest.raises(UserError, match="a matcher needs"):
        PrototypeMatcher(CHANNELS, STRIDE, **setting)


def test_matcher_search_ignores_padding():
    maps = build_maps([(0, 5, 5, 9, 9)])
    maps.image_sizes = torch.tensor([[2.0 * STRIDE, 3 * STRIDE]])
    actual = PrototypeMatcher(CHANNELS, STRIDE).search(maps, build_axis_prototypes([1]))
    assert (actual.scores > 0).sum() == 6 and (actual.boxes[..., 2:] <= maps.image_sizes).all()


def test_blend_quality_affects_only_same_class_and_overlapping_boxes():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 7], [0, 0, 10, 4]]])
    actual = Candidates(
        torch.tensor([[1, 0]]), boxes[:, None, :1].expand(1, 2, 1, 4), torch.full((1, 2, 1), 0.8)
    )
    matcher = PrototypeMatcher(CHANNELS, STRIDE, weight=0.5)
    blended = matcher.blend_quality(
        torch.full((1, 3), 0.2), boxes, actual, build_axis_prototypes([500, 5, 5])
    )
    torch.testing.assert_close(blended[0].T, torch.tensor([[0.2] * 3, [0.5, 0.3, 0.1], [0.1] * 3]))


def test_matcher_detects_class_unlabeled_in_training():
    torch.manual_seed(0)
    random, novel = np.random.default_rng(0), 12

    def sample_object(label, top):
        x, width, height = random.integers((0, 3, 3), (5, 7, 6)).tolist()
        return label, x, top, x + width, top + height

    matcher = PrototypeMatcher(
        CHANNELS, STRIDE, channels=16, dilations=[1, 2, 1], feature_channels=2, queries=1
    )
    optimizer, known = torch.optim.Adam(matcher.parameters(), 5e-3), build_axis_prototypes([100] * novel)
    for _ in range(150):
        tops = random.choice([0, 5], 4).tolist()
        images = [
            [sample_object(int(random.integers(novel)), top), sample_object(novel, 5 - top)] for top in tops
        ]
        gt_boxes = torch.tensor(images)[:, :1]
        targets = Targets(
            gt_boxes[..., 1:] * float(STRIDE), gt_boxes[..., 0], torch.ones(4, 1, dtype=torch.bool)
        )
        optimizer.zero_grad()
        sum(matcher.loss(build_maps(*images), targets, known).values()).backward()
        optimizer.step()

    images = [[sample_object(novel, top), sample_object(0, 5 - top)] for top in (0, 5) * 10]
    best = matcher.propose(
        matcher.search(build_maps(*images), build_axis_prototypes([100] * novel + [1]))
    ).boxes[:, 0]
    assert (iou(best, torch.tensor(images)[:, 0, 1:] * STRIDE) > 0.5).float().mean() >= 0.9
