"""The batched heads compute what MMDetection's own do."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.models.structures import Targets
from mmfsod.models.task_modules.assigner import BatchedMaxIoUAssigner

# isort: split
from mmdet.models.task_modules import MaxIoUAssigner
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData

OBJECTS = [(0, 4, 4, 22, 20), (2, 30, 10, 60, 44)], [(1, 8, 16, 40, 46)], []
STRIDES = [8, 16, 32]
RPN = {key: tiny.MODEL["rpn_head"][key] for key in ("anchor_generator", "loss_bbox")}
# Whole numbers on a small grid, so that ties are common.
boxes = st.tuples(*[st.integers(0, 6)] * 2, *[st.integers(1, 6)] * 2).map(
    lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3])
)


@given(
    priors=st.lists(boxes, min_size=1, max_size=20),
    gt_boxes=st.lists(st.lists(boxes, max_size=4), min_size=1, max_size=3),
    low_quality=st.booleans(),
)
def test_assigner_matches_max_iou_assigner(priors, gt_boxes, low_quality, device):
    settings = dict(pos_iou_thr=0.5, neg_iou_thr=0.25, min_pos_iou=0.125, match_low_quality=low_quality)
    samples = tiny.build_batch(*([(0, *box) for box in image] for image in gt_boxes), size=(1, 1))[1]
    priors = torch.tensor(priors, dtype=torch.float32)
    valid = torch.stack([(torch.arange(len(priors)) + image) % 4 > 0 for image in range(len(gt_boxes))])
    assignment = BatchedMaxIoUAssigner(**settings).assign_batch(
        priors[None].to(device), valid.to(device), Targets.from_samples(samples, device)
    )
    actual = torch.where(assignment.positive, assignment.target + 1, assignment.negative.long() - 1).cpu()
    assert (actual[~valid] == -1).all()
    for image, sample in enumerate(samples):
        stock = MaxIoUAssigner(**settings).assign(
            InstanceData(priors=priors[valid[image]]), sample.gt_instances
        )
        assert actual[image, valid[image]].tolist() == stock.gt_inds.tolist()
        torch.testing.assert_close(assignment.iou[image].cpu()[valid[image]], stock.max_overlaps)


def test_rpn_forward_sampled_matches_dense_forward(device):
    model = tiny.build_tiny_detector({"train_cfg.rpn.sampler.num": 120}, device)
    rpn, (images, samples) = model.rpn_head, tiny.build_batch(*OBJECTS, size=(40, 72))
    maps = model.extract_feat(images)
    anchors = rpn.sample_anchors(maps, Targets.from_samples(samples, device))
    assert set(anchors.level.tolist()) == {0, 1, 2}
    row = (anchors.rois[:, None, 1:] == torch.cat(rpn.get_level_anchors(maps))).all(2).nonzero()[:, 1]
    dense = [
        torch.cat([level.permute(0, 2, 3, 1).reshape(3, -1, width) for level in outputs], 1)
        for outputs, width in zip(rpn(maps.pyramid), (3, 4), strict=True)
    ]
    results = [
        torch.cat(rpn.forward_sampled(maps, anchors)[1:], 1),
        torch.cat(dense, 2)[anchors.rois[:, 0].long(), row],
    ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    inputs = [*maps.pyramid, *(p for name, p in rpn.named_parameters() if name.startswith("rpn_"))]
    upstream = torch.randn_like(results[0])
    gradients = [torch.autograd.grad(result, inputs, upstream, retain_graph=True) for result in results]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def build_baseline_detector(device, class_agnostic=False):
    """Build a detector whose samplers keep every box, so that its losses are deterministic."""
    roi_head = {key: tiny.MODEL["roi_head"][key] for key in ("bbox_roi_extractor", "bbox_head")}
    exhaustive_sampler = dict(type="BatchedRandomSampler", num=1000, pos_fraction=0.5)
    overrides = {
        "rpn_head": dict(type="BatchedRPNHead", **RPN),
        "roi_head": dict(type="BatchedRoIHead", **roi_head),
        "roi_head.bbox_head.reg_class_agnostic": class_agnostic,
        "train_cfg.rpn.sampler": exhaustive_sampler,
        "train_cfg.rcnn.sampler": exhaustive_sampler,
    }
    return tiny.build_tiny_detector(overrides, device)


def build_stock_heads(model, device):
    def train_cfg(stage):
        assigner = {**model.train_cfg[stage].assigner, "type": "MaxIoUAssigner"}
        sampler = dict(type="RandomSampler", num=1000, pos_fraction=0.5, add_gt_as_proposals=stage == "rcnn")
        return dict(assigner=assigner, sampler=sampler, pos_weight=-1, allowed_border=-1)

    rpn = dict(RPN, type="RPNHead", in_channels=8, feat_channels=8, test_cfg=model.test_cfg.rpn)
    rpn.update(anchor_generator=dict(RPN["anchor_generator"], strides=STRIDES), train_cfg=train_cfg("rpn"))
    layer = dict(type="RoIAlign", output_size=2, sampling_ratio=0, use_torchvision=True)
    box_head = dict(tiny.MODEL["roi_head"]["bbox_head"], in_channels=8, roi_feat_size=2, num_classes=3)
    roi_head = dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=layer,
            out_channels=8,
            featmap_strides=STRIDES,
            finest_scale=8,
        ),
        bbox_head=dict(box_head, reg_class_agnostic=model.roi_head.bbox_head.reg_class_agnostic),
        train_cfg=train_cfg("rcnn"),
        test_cfg=model.test_cfg.rcnn,
    )
    heads = [MODELS.build(ConfigDict(cfg)).to(device) for cfg in (rpn, roi_head)]
    for head, actual in zip(heads, (model.rpn_head, model.roi_head), strict=True):
        head.load_state_dict(actual.state_dict())
    return heads


@pytest.mark.parametrize("class_agnostic", [False, True])
@torch.no_grad()
def test_proposals_and_detections_match_stock_heads(class_agnostic, device):
    model = build_baseline_detector(device, class_agnostic)
    (rpn, roi_head), (images, samples) = build_stock_heads(model, device), tiny.build_batch(*OBJECTS)
    maps = model.extract_feat(images)
    proposals = rpn.predict(maps.pyramid, samples)
    for boxes, valid, expected in zip(
        *model.rpn_head.propose(maps, model.test_cfg.rpn)[:2], proposals, strict=True
    ):
        torch.testing.assert_close(boxes[valid], expected.bboxes, atol=1e-3, rtol=0)
    detections = roi_head.predict(maps.pyramid, proposals, samples, rescale=True)
    for sample, expected in zip(model(images, samples, mode="predict"), detections, strict=True):
        assert len(expected) == 10
        torch.testing.assert_close(sample.pred_instances.to_dict(), expected.to_dict(), atol=1e-3, rtol=0)


def test_losses_match_stock_heads(device):
    """Without the empty image, for which MMDetection counts one positive anchor too many."""
    model = build_baseline_detector(device)
    (rpn, roi_head), (images, samples) = build_stock_heads(model, device), tiny.build_batch(*OBJECTS[:2])
    actual = {name: value.item() for name, value in model(images, samples, mode="loss").items()}
    pyramid, samples = model.extract_feat(images).pyramid, [sample.to(device) for sample in samples]
    with torch.no_grad():
        stock = roi_head.loss(pyramid, rpn.predict(pyramid, samples), samples)
        for sample in samples:
            sample.gt_instances.labels.zero_()  # As TwoStageDetector does for its RPN.
        expected = {name: sum(levels).item() for name, levels in rpn.loss(pyramid, samples).items()}
    expected.update(loss_cls=stock["loss_cls"].item(), loss_bbox=stock["loss_bbox"].item())
    assert actual == pytest.approx(expected, rel=1e-4)
