from types import SimpleNamespace

import papers
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.models.losses.contrastive import ContrastiveHead, supervised_contrastive_loss
from mmfsod.models.roi_heads.bbox_heads.cosine import CosineLinear
from mmfsod.models.structures import Targets
from mmfsod.models.task_modules.assigner import BatchedAssignResult
from mmfsod.models.task_modules.samplers import BatchedRandomSampler, HierarchicalSampler

OBJECTS = [(0, 4, 4, 22, 20), (2, 30, 10, 60, 44)], [(1, 8, 16, 40, 46)]


def count_samples_per_level(sampler, level_sizes, negatives, positives=0, device="cpu"):
    """Each level starts with its negatives. The positives end the first level."""
    negative = torch.cat([torch.arange(size) < n for size, n in zip(level_sizes, negatives, strict=True)])
    positive = torch.zeros_like(negative)
    positive[level_sizes[0] - positives : level_sizes[0]] = True
    assignment = BatchedAssignResult(None, None, positive[None].to(device), negative[None].to(device))
    index, valid = sampler.sample_batch(assignment, level_sizes)
    sampled = index[valid].cpu()
    assert len(set(sampled.tolist())) == len(sampled) and (negative | positive)[sampled].all()
    level = torch.repeat_interleave(torch.tensor(level_sizes))[sampled[negative[sampled]]]
    return int(positive[sampled].sum()), level.bincount(minlength=len(level_sizes)).tolist()


def test_hierarchical_sampler_matches_paper_example(device):
    sizes = [120_000, 30_000, 7_500, 1_875, 507]
    sampled = count_samples_per_level(HierarchicalSampler(256, 0.5), sizes, [119_000, *sizes[1:]], 38, device)
    assert sampled == (38, [43, 43, 44, 44, 44])


@given(
    negatives=st.lists(st.integers(0, 30), min_size=1, max_size=7),
    positives=st.integers(0, 40),
    num=st.integers(2, 64),
)
def test_hierarchical_sampler_matches_round_robin_from_coarsest_level(negatives, positives, num):
    positive_count = min(positives, num // 2)
    expected, remaining = [0] * len(negatives), min(num - positive_count, sum(negatives))
    while remaining:
        for level in reversed(range(len(negatives))):
            if remaining and expected[level] < negatives[level]:
                expected[level] += 1
                remaining -= 1
    sizes = [negatives[0] + 40] + [n + 1 for n in negatives[1:]]
    assert count_samples_per_level(HierarchicalSampler(num, 0.5), sizes, negatives, positives) == (
        positive_count,
        expected,
    )
    baseline = count_samples_per_level(BatchedRandomSampler(num, 0.5), sizes, negatives, positives)
    assert (baseline[0], sum(baseline[1])) == (positive_count, sum(expected))


def test_hierarchical_sampler_is_uniform_within_level():
    torch.manual_seed(0)
    negative = torch.ones(4000, 12, dtype=torch.bool)
    index, valid = HierarchicalSampler(4, 0.5).sample_batch(
        BatchedAssignResult(None, None, ~negative, negative), [8, 4]
    )
    assert (index[valid].bincount() / 4000).tolist() == pytest.approx([0.25] * 8 + [0.5] * 4, abs=0.03)


@given(labels=st.lists(st.integers(0, 2), min_size=1, max_size=9), temperature=st.floats(0.05, 1))
def test_contrastive_loss_matches_equation_5(labels, temperature):
    torch.manual_seed(len(labels))
    embeddings = torch.randn(len(labels), 5) * 3
    expected = [
        papers.contrastive_term(i, embeddings.tolist(), labels, temperature) for i in range(len(labels))
    ]
    losses = supervised_contrastive_loss(embeddings, torch.tensor(labels), temperature)
    assert losses.tolist() == pytest.approx(expected, abs=1e-4)


def test_ternary_rpn_loss_matches_equations_2_to_4(device):
    model = tiny.build_tiny_detector(device=device)
    rpn, (images, samples) = model.rpn_head, tiny.build_batch(*OBJECTS)
    maps, targets = model.extract_feat(images), Targets.from_samples(samples, device)
    torch.manual_seed(0)
    anchors = rpn.sample_anchors(maps, targets)
    hidden, logits, deltas = rpn.forward_sampled(maps, anchors)
    confidences = [
        max(papers.softmax(row)[:-1])
        for row in model.roi_head.forward_rois(maps, anchors.rois).logits.tolist()
    ]
    rpn.potential_thr = sum(confidences) / len(confidences)

    labels, ious, regression = [], [], 0.0
    for i, (image, *box) in enumerate(anchors.rois.tolist()):
        gt_box = max((o[1:] for o in OBJECTS[int(image)]), key=lambda gt_box: papers.iou(box, gt_box))
        ious.append(papers.iou(box, gt_box))
        if anchors.positive[i]:
            labels.append(1)
            regression += papers.regression_error(deltas[i].tolist(), box, gt_box)
        else:
            assert ious[-1] < 0.3
            labels.append(2 if confidences[i] > rpn.potential_thr else 0)
    assert set(labels) == {0, 1, 2}
    features = torch.cat([hidden, torch.eye(3, device=device)[anchors.prior_index]], 1)
    contrast = papers.contrastive_loss(rpn.contrast.project(features).tolist(), labels, 0.2, ious, phi=0.3)

    torch.manual_seed(0)
    losses = {name: value.item() for name, value in rpn.loss(maps, samples, model.classify_rois).items()}
    expected = {
        "loss_rpn_cls": papers.cross_entropy(logits.tolist(), labels),
        "loss_rpn_contrast": 0.5 * contrast,
        "loss_rpn_bbox": regression / len(labels),
        "anchors_negative": labels.count(0),
        "anchors_active": labels.count(1),
        "anchors_potential": labels.count(2),
        "rpn_contrast_rows": sum(iou >= 0.3 for iou in ious),
    }
    assert losses == pytest.approx(expected, rel=1e-4)


def test_roi_contrast_includes_background_and_gates_by_iou(device):
    model = tiny.build_tiny_detector({"roi_head.contrast.halve_at": []}, device)
    head, (images, samples) = model.roi_head, tiny.build_batch(*OBJECTS)
    maps, targets = model.extract_feat(images), Targets.from_samples(samples, device)
    sampled = head.sample_rois(maps, model.rpn_head.propose(maps, model.train_cfg.rpn_proposal), targets)
    outputs = head.forward_rois(maps, sampled.rois)
    embeddings, labels = head.contrast.project(outputs.embeddings).tolist(), sampled.labels.tolist()
    assert 3 in labels
    expected = 0.5 * papers.contrastive_loss(embeddings, labels, 0.2, sampled.iou.tolist(), phi=0.5)
    loss = head.proposal_loss(maps, sampled, outputs, targets)["loss_contrast"]
    assert loss.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("rank_by", "order"), [("object", [0, 2, 1]), ("max", [1, 0, 2]), ("sum", [2, 1, 0])]
)
def test_objectness_follows_rank_by(rank_by, order):
    logits = torch.tensor([[9.0, 3, -2], [0, -1, 4], [0, 2, 2]])
    scores = tiny.build_tiny_detector({"rpn_head.rank_by": rank_by}).rpn_head.objectness(logits)
    assert scores.argsort(descending=True).tolist() == order


def test_proposals_are_ranked_by_combined_score():
    """Moving all evidence from "object" to "potential object" must change nothing."""
    model = tiny.build_tiny_detector({"rpn_head.rank_by": "max"})
    maps, layer = model.extract_feat(tiny.build_batch([], [])[0]), model.rpn_head.rpn_cls
    before = model.rpn_head.propose(maps, model.test_cfg.rpn)
    swapped = torch.arange(9).view(3, 3)[:, [0, 2, 1]].flatten()
    layer.load_state_dict({name: tensor[swapped] for name, tensor in layer.state_dict().items()})
    torch.testing.assert_close(model.rpn_head.propose(maps, model.test_cfg.rpn), before)


def get_parameters_with_gradient(model, loss):
    model.zero_grad()
    loss.backward(retain_graph=True)
    return {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}


def test_rpn_losses_train_rpn_but_not_roi_head(device):
    model = tiny.build_tiny_detector({"rpn_head.potential_thr": 0.0}, device)
    losses = model(*tiny.build_batch(*OBJECTS), mode="loss")
    assert losses["anchors_potential"] > 0
    for name in ("loss_rpn_cls", "loss_rpn_contrast"):
        trained = get_parameters_with_gradient(model, losses[name])
        assert {"rpn_head.rpn_conv.weight", "neck.reduce.weight"} <= trained
        assert not any(parameter.startswith("roi_head") for parameter in trained)
    assert "roi_head.bbox_head.shared_fcs.0.weight" in get_parameters_with_gradient(
        model, losses["loss_contrast"]
    )


def test_ternary_rpn_without_threshold_has_no_potential_anchors():
    losses = tiny.build_tiny_detector({"rpn_head.potential_thr": None})(
        *tiny.build_batch(*OBJECTS), mode="loss"
    )
    assert losses["anchors_potential"] == 0


@given(rows=st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0.1, 0.5, 0.9])), min_size=1, max_size=9))
def test_contrastive_head_gated_normalizer_matches_released_formula(rows):
    torch.manual_seed(len(rows))
    labels, ious = map(list, zip(*rows, strict=True))
    head, features = ContrastiveHead(4, 3, 0.2, 0.5, 0.3, normalizer="gated"), torch.randn(len(rows), 4) + 1
    loss, row_count = head(features, torch.tensor(labels), torch.tensor(ious))
    embeddings = head.project(features).tolist()
    if all(any(embedding) for embedding in embeddings):
        expected = 0.3 * papers.released_contrastive_loss(embeddings, labels, 0.2, ious, 0.5)
        assert loss.item() == pytest.approx(expected, abs=1e-4)
    assert row_count == sum(iou >= 0.5 for iou in ious)


@pytest.mark.parametrize(("rule", "expected"), [("logit", [2, 0, 0, 2, 1]), ("probability", [0, 0, 0, 2, 1])])
def test_ternary_labels_follow_selected_rule(rule, expected):
    # A weak foreground winner, a background winner, a winner below 0.75, a confident class, a positive.
    logits = torch.tensor([[1.0, 0, 0.9], [2, 0, 3], [0.5, 0, -0.1], [0, 9, 0], [9, 0, 0]])
    anchors = SimpleNamespace(rois=None, positive=torch.tensor([False] * 4 + [True]))
    head = tiny.build_tiny_detector({"rpn_head.potential_on": rule, "rpn_head.potential_thr": 0.75}).rpn_head

    def classify(maps, rois, return_logits=False):
        return logits if return_logits else logits.softmax(1)

    assert head.ternary_labels(anchors, None, classify).tolist() == expected


def test_topk_rank_by_selects_candidates_but_keeps_object_scores():
    logits = torch.tensor([[[9.0, 3, -2], [0, -1, 4], [0, 2, 2]]])
    scores, indices = tiny.build_tiny_detector({"rpn_head.topk_rank_by": "max"}).rpn_head.select_topk(
        logits, 2
    )
    assert (indices.tolist(), scores.tolist()) == ([[1, 0]], [[-1, 3]])


def test_side_contrast_trains_neck_but_not_box_head():
    roi_head = {key: tiny.MODEL["roi_head"][key] for key in ("bbox_roi_extractor", "bbox_head", "contrast")}
    model = tiny.build_tiny_detector(
        {"roi_head": roi_head | {"type": "SideContrastRoIHead"}, "roi_head.contrast.min_iou": 0}
    )
    trained = get_parameters_with_gradient(
        model, model(*tiny.build_batch(*OBJECTS), mode="loss")["loss_contrast"]
    )
    assert {"roi_head.side_fcs.1.weight", "neck.reduce.weight"} <= trained
    assert not any(name.startswith(("roi_head.bbox_head", "rpn_head")) for name in trained)


def test_cosine_linear_renormalizes_rows_only_in_training():
    torch.manual_seed(0)
    layer, features = CosineLinear(6, 3, bias=False), torch.randn(4, 6)
    initial = layer.weight.detach().clone()
    expected = 20 * torch.cosine_similarity(features[:, None], initial, dim=2)
    torch.testing.assert_close(layer.eval()(features), expected, atol=1e-2, rtol=0)
    assert layer.weight.equal(initial)

    logits = layer.train()(features)
    logits.sum().backward()
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(layer.weight.norm(dim=1), torch.ones(3))
    # As in TFA, the gradient is that of a plain linear layer over unit rows.
    torch.testing.assert_close(
        layer.weight.grad, (20 * features / features.norm(dim=1)[:, None]).sum(0).expand(3, 6)
    )
