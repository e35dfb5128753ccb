"""The modules of the proto recipes, each against NumPy or a case with a known result."""

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.errors import UserError
from mmfsod.models.detectors.map_augment import zoom_and_crop
from mmfsod.models.necks.dilated import compute_neighbor_similarity
from mmfsod.models.roi_heads.prototype.object_bank import ObjectBank, select_unlabeled_objects
from mmfsod.models.roi_heads.prototype.outline import OutlineHead
from mmfsod.models.roi_heads.prototype.prototypes import ClassPrototypes
from mmfsod.models.roi_heads.prototype.scorer import PrototypeScorer
from mmfsod.models.structures import BoxOutputs, FeatureMaps, RoISet, Targets
from mmfsod.models.task_modules.assigner import BatchedAssignResult
from mmfsod.models.task_modules.samplers import BatchedRandomSampler
from mmfsod.ops.box_pooling import pool_box_means

WHOLE = torch.tensor([[0.0, 0.0, 2.0, 2.0]])


def add_features(prototypes, features, labels):
    """Each feature fills one image, which one box covers."""
    totals = prototypes.create_totals()
    for feature, label in zip(features, labels, strict=True):
        prototypes.accumulate_statistics(totals, feature.expand(2, 2, -1), WHOLE, torch.tensor([label]))
    prototypes.update_prototypes(totals)
    return prototypes


def test_pool_box_means_matches_triangular_weights():
    features = torch.randn(9, 11, 3, generator=torch.Generator().manual_seed(0))
    total, weights = torch.zeros(3), 0
    for y in range(9):
        for x in range(11):
            weight = max(0, 1 - abs(x + 0.5 - 5) / (0.6 * 6)) * max(0, 1 - abs(y + 0.5 - 3.5) / (0.6 * 5))
            total, weights = total + weight * features[y, x], weights + weight
    torch.testing.assert_close(pool_box_means(features, torch.tensor([[2.0, 1, 8, 6]]))[0], total / weights)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 4))
def test_neighbor_similarity_matches_scipy(height, width, distance):
    features = np.random.default_rng(0).normal(size=(height, width, 3))
    expected = np.zeros((4, height, width))
    for channel, (down, right) in enumerate([(0, 1), (1, 1), (1, 0), (1, -1)]):
        for y, x in np.ndindex(height, width):
            if y + down * distance < height and 0 <= x + right * distance < width:
                other = features[y + down * distance, x + right * distance]
                expected[channel, y, x] = 1 - scipy.spatial.distance.cosine(features[y, x], other)
    actual = compute_neighbor_similarity(torch.tensor(features).permute(2, 0, 1)[None], [distance])[0]
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_scorer_with_class_specific_regression_raises():
    with pytest.raises(UserError, match="reg_class_agnostic=True"):
        tiny.build_tiny_detector({"roi_head.scorer": dict(type="PrototypeScorer")})


def test_whitening_is_power_of_within_class_scatter():
    random = np.random.default_rng(0)
    labels = np.array([0] * 30 + [1] * 10)
    features = random.normal(size=(40, 4)) @ random.normal(size=(4, 4)) + 5 * labels[:, None]
    prototypes = add_features(
        ClassPrototypes(4, 2, 0.75, 0.1), torch.tensor(features).float(), labels.tolist()
    )

    groups = [features[labels == label] for label in (0, 1)]
    scatter = sum(np.cov(group.T, bias=True) * len(group) ** 0.5 for group in groups)
    shrunk = (scatter / (np.trace(scatter) / 4) + 0.1 * np.eye(4)) / 1.1
    np.testing.assert_allclose(
        prototypes.whitening, scipy.linalg.fractional_matrix_power(shrunk, -0.375), atol=1e-4
    )
    np.testing.assert_allclose(prototypes.class_means, [group.mean(0) for group in groups], atol=1e-5)


def test_whitening_with_one_shot_per_class_is_unchanged():
    prototypes = add_features(ClassPrototypes(3, 2, 1, 1), torch.eye(3)[:2] * 7, [0, 1])
    torch.testing.assert_close(prototypes.whitening, torch.eye(3))


def test_update_prototypes_with_inherited_class_keeps_whitening():
    prototypes = add_features(ClassPrototypes(2, 2, 1, 1), torch.tensor([[1.0, 0], [3, 1]]), [0, 0])
    center, whitening = prototypes.feature_mean.clone(), prototypes.whitening.clone()
    add_features(prototypes, torch.tensor([[5.0, 2], [0, 9]]), [0, 1])
    torch.testing.assert_close(prototypes.class_means, torch.tensor([[3.0, 1], [0, 9]]))
    assert prototypes.feature_mean.equal(center) and prototypes.whitening.equal(whitening)


def test_object_bank_moves_only_new_prototypes_by_own_neighbors():
    prototypes = ClassPrototypes(2, 2, 0, 1)
    prototypes.class_means.copy_(torch.tensor([[1.0, 0], [0, 1]]))
    prototypes.class_counts.fill_(1)
    bank = ObjectBank(2, size=4, neighbours=2, weight=2, rounds=1)
    bank.fill(torch.tensor([[0.6, 0.8], [0.8, 0.6]]), torch.ones(2))
    bank.refine(prototypes, is_new=torch.tensor([False, True]))
    moved = (torch.tensor([0.0, 1]) + 0.8 * torch.tensor([0.6, 0.8])) / 1.8
    torch.testing.assert_close(prototypes.class_means, torch.stack([torch.tensor([1.0, 0]), moved]))


def test_select_unlabeled_objects_excludes_ground_truth_parts_and_duplicates():
    boxes = torch.tensor([[0.0, 0, 10, 11], [1, 1, 3, 3], [20, 20, 30, 30], [21, 20, 30, 30], [40, 0, 50, 9]])
    quality = torch.tensor([0.9, 0.8, 0.5, 0.6, 0.7])
    assert select_unlabeled_objects(boxes, quality, torch.tensor([[0.0, 0, 10, 10]])).tolist() == [4, 3]


def test_outline_descriptors_are_rotation_invariant():
    torch.manual_seed(0)
    features, prototypes = (torch.nn.functional.normalize(torch.randn(*s, 8), dim=-1) for s in ((6, 7), (3,)))
    rotation, boxes = torch.linalg.qr(torch.randn(8, 8))[0], torch.tensor([[1.0, 1, 4, 5], [0, 0, 7, 6]])
    compute_descriptors = OutlineHead().eval().compute_descriptors
    rotated = compute_descriptors(features @ rotation, boxes, prototypes @ rotation)
    torch.testing.assert_close(
        rotated, compute_descriptors(features, boxes, prototypes), atol=1e-4, rtol=1e-4
    )


@pytest.fixture
def scene():
    """A scorer, and an image that looks like its one class all over."""
    scorer = PrototypeScorer(2, 1, 1, 4, unlabelled_likeness=0.5)
    scorer.class_means.copy_(torch.tensor([[1.0, 0]]))
    backbone = torch.tensor([1.0, 0]).view(1, 2, 1, 1).expand(1, 2, 8, 8)
    return scorer, FeatureMaps((), backbone, torch.tensor([[8.0, 8]]))


@pytest.mark.parametrize(
    ("overlap", "expected"), [([0.9, 0, 0, 0], [0, 1, 1, 1]), ([0.9, 0.3, 0.8, 0], [0] * 4)]
)
def test_find_unlabeled_boxes_applies_only_to_partially_labeled_images(scene, overlap, expected):
    scorer, maps = scene
    assert (
        scorer.find_unlabeled_boxes(maps, WHOLE.expand(1, 4, 4), torch.tensor([overlap]))[0].tolist()
        == expected
    )


def test_quality_loss_ignores_boxes_far_from_ground_truth(scene):
    scorer, maps = scene
    boxes, embeddings = torch.tensor([[0.0, 0, 2, 2], [5, 5, 8, 8]]), torch.ones(2, 4, requires_grad=True)
    sampled = RoISet(torch.cat([torch.zeros(2, 1), boxes], 1), None, None, None)
    targets = Targets(WHOLE[None], torch.zeros(1, 1), torch.ones(1, 1, dtype=torch.bool))
    sum(scorer.loss(maps, sampled, BoxOutputs(None, None, embeddings), boxes, targets).values()).backward()
    assert embeddings.grad.any(1).tolist() == [True, False]


@given(st.integers(0, 2**31), st.integers(0, 30), st.integers(0, 20))
def test_zoom_and_crop_keeps_box_on_object(seed, x, y):
    torch.manual_seed(seed)
    map_ = torch.zeros(1, 26, 36)
    map_[0, y : y + 6, x : x + 6] = 1
    view, boxes, keep_mask = zoom_and_crop(map_, torch.tensor([[x, y, x + 6.0, y + 6]]), zoom=1.5, window=16)
    rows, columns = torch.where(view[0] > 0.5)
    object_box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
    assert keep_mask.all() and max(view.shape) <= 16
    torch.testing.assert_close(boxes[0], object_box, atol=1, rtol=0)


def test_per_object_sampling_balances_objects():
    torch.manual_seed(0)
    target = torch.tensor([0] * 2 + [1] * 98).expand(2000, -1)
    all_true = torch.ones_like(target, dtype=torch.bool)
    assignment = BatchedAssignResult(target, all_true.float(), all_true, ~all_true)
    index, valid = BatchedRandomSampler(num=1, pos_fraction=1, per_object=True).sample_batch(
        assignment, [100]
    )
    assert valid.all() and (index < 2).float().mean() == pytest.approx(0.5, abs=0.04)
