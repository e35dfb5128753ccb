import math
import statistics

import papers
import pytest
import tiny
import torch

from mmfsod.errors import UserError
from mmfsod.models.structures import Proposals, Targets
from mmfsod.models.task_modules import offsets

OBJECTS = [(0, 4, 4, 22, 20), (2, 30, 10, 60, 44)], [(0, 8, 16, 40, 46)]
MEAN, STD = [0.02, -0.01, 0.05, 0.0], [0.04, 0.08, 0.12, 0.06]


def test_offset_statistics_match_equation_2(device):
    torch.manual_seed(0)
    targets = Targets.from_samples(tiny.build_batch(*OBJECTS)[1], device)
    near = torch.tensor([[objects[k % len(objects)][1:] for k in range(30)] for objects in OBJECTS])
    boxes, valid = near + torch.randn(2, 30, 4) * 3, torch.rand(2, 30) < 0.8
    counted = []
    for image, objects in enumerate(OBJECTS):
        for box in boxes[image, valid[image]].tolist():
            gt_box = max((o[1:] for o in objects), key=lambda gt_box: papers.iou(box, gt_box))
            if papers.iou(box, gt_box) >= 0.7:
                counted.append(papers.offset(box, gt_box))
    assert 10 < len(counted) < valid.sum()

    actual, _ = offsets.compute_proposal_offsets(Proposals(boxes.to(device), valid.to(device)), targets, 0.7)
    measured, columns = offsets.compute_offset_statistics(actual), list(zip(*counted, strict=True))
    assert measured["mean"] == pytest.approx([statistics.fmean(column) for column in columns], abs=1e-6)
    assert measured["std"] == pytest.approx([statistics.pstdev(column) for column in columns], abs=1e-6)


def sample_offsets(device="cpu", **settings):
    torch.manual_seed(0)
    gt_box = [10.0, 200.0, 110.0, 230.0]
    (boxes,) = offsets.OffsetSampler(per_box=4000, **settings)(torch.tensor([gt_box], device=device))
    return torch.tensor([papers.offset(box, gt_box) for box in boxes.tolist()])


def test_offset_sampler_gaussian_matches_statistics(device):
    sampled = sample_offsets(device, mean=MEAN, std=STD)
    assert sampled.mean(0).tolist() == pytest.approx(MEAN, abs=0.008)
    assert sampled.std(0).tolist() == pytest.approx(STD, rel=0.05)
    within_one_deviation = ((sampled - torch.tensor(MEAN)).abs() < torch.tensor(STD)).float().mean()
    assert within_one_deviation.item() == pytest.approx(0.683, abs=0.015)


def test_offset_sampler_uniform_spans_half_width():
    sampled = sample_offsets(distribution="uniform", half_width=0.2)
    assert [*sampled.amax(0).tolist(), *(-sampled.amin(0)).tolist()] == pytest.approx([0.2] * 8, abs=0.002)
    assert sampled.std(0).tolist() == pytest.approx([0.2 / math.sqrt(3)] * 4, rel=0.05)


def test_offset_sampler_default_uniform_maximizes_overlap_with_normal():
    x = torch.linspace(0, 1, 2000)
    radii = torch.linspace(1, 2, 1001)[:, None]
    normal = torch.exp(-((x * radii) ** 2) / 2) / math.sqrt(2 * math.pi)
    best = radii[(torch.minimum(normal, 0.5 / radii) * radii).mean(1).argmax()].item()
    sampled = sample_offsets(distribution="uniform", std=STD)
    assert sampled.amax(0).tolist() == pytest.approx([best * std for std in STD], rel=0.01)


def test_offset_sampler_large_std_keeps_positive_sizes():
    assert sample_offsets(std=[2.0] * 4)[:, 2:].min() > -1


def test_offset_sampler_without_statistics_raises():
    with pytest.raises(UserError, match="no offset statistics"):
        sample_offsets()


def test_calibrated_rois_keep_source_image_and_label(device):
    head = tiny.build_tiny_detector({"roi_head.sampling.std": [0.0] * 4}, device).roi_head
    sampled = head.sample_calibrated_rois(
        Targets.from_samples(tiny.build_batch(OBJECTS[0], [], OBJECTS[1])[1], device)
    )
    sources = [(0, *OBJECTS[0][0]), (0, *OBJECTS[0][1]), (2, *OBJECTS[1][0])]
    assert sampled.rois.tolist() == [[image, *box] for image, _, *box in sources for _ in range(3)]
    assert sampled.labels.tolist() == [label for _, label, *_ in sources for _ in range(3)]


def compute_reference_losses(head, maps, rois):
    outputs, labels = head.forward_rois(maps, rois.rois), rois.labels.tolist()
    regression = 0.0
    for i, label in enumerate(labels):
        if label < 3:
            deltas, box = outputs.deltas[i, 4 * label : 4 * label + 4].tolist(), rois.rois[i, 1:].tolist()
            gt_box = rois.target_boxes[i].tolist()
            regression += papers.regression_error(deltas, box, gt_box, (0.1, 0.1, 0.2, 0.2))
    return papers.cross_entropy(outputs.logits.tolist(), labels), regression / len(labels)


@pytest.mark.parametrize("contrast_on", ["sampled", "proposals", "both"])
def test_pdc_loss_matches_equations_5_to_10(contrast_on, device):
    model = tiny.build_tiny_detector({"roi_head.contrast": None, "roi_head.contrast_on": contrast_on}, device)
    head, (images, samples) = model.roi_head, tiny.build_batch(*OBJECTS)
    maps, targets = model.extract_feat(images), Targets.from_samples(samples, device)
    proposals = model.rpn_head.propose(maps, model.train_cfg.rpn_proposal)
    torch.manual_seed(0)
    proposed, sampled = head.sample_rois(maps, proposals, targets), head.sample_calibrated_rois(targets)

    embeddings, labels = [], []
    for rois in {"sampled": [sampled], "proposals": [proposed], "both": [proposed, sampled]}[contrast_on]:
        objects = rois.labels < 3
        embeddings += head.sampled_contrast.project(
            head.forward_rois(maps, rois.rois[objects]).embeddings
        ).tolist()
        labels += rois.labels[objects].tolist()
    baseline, calibrated = (
        compute_reference_losses(head, maps, proposed),
        compute_reference_losses(head, maps, sampled),
    )
    expected = {
        "loss_cls": baseline[0],
        "loss_bbox": baseline[1],
        "loss_pdc_cls": 0.1 * calibrated[0],
        "loss_pdc_contrast": 0.1 * papers.contrastive_loss(embeddings, labels, 0.2),
        "loss_pdc_bbox": 0.1 * calibrated[1],
        "pdc_contrast_rows": len(labels),
    }
    torch.manual_seed(0)
    losses = head.loss(maps, proposals.to_instances(), samples)
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(expected, rel=1e-4)
