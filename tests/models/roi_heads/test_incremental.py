"""Old classes' detections after classes are added."""

from pathlib import Path

import pytest
import tiny
import torch
from mmengine.config import ConfigDict

from mmfsod.engine.transfer import transfer_base_weights
from mmfsod.errors import UserError
from mmfsod.models.roi_heads.incremental import select_incremental_detections
from mmfsod.ops.boxes import iou

CLASSES = ("a", "b", "c", "d", "e")
SCORER = {"roi_head.bbox_head.reg_class_agnostic": True, "frozen": ["backbone"]}
VARIANTS = {
    "softmax": {},
    "outline": SCORER | {"roi_head.scorer": dict(type="PrototypeScorer")},
    "matcher": SCORER
    | {"roi_head.scorer": dict(type="PrototypeScorer", matcher=dict(channels=8, queries=1))},
}


def build_model(variant, class_count, previous_class_counts, max_per_img):
    test_cfg = tiny.build_model_config()["test_cfg"] | {"mirror": True}
    test_cfg["rcnn"].update(score_thr=0, refine=1, part_penalty=0.35, max_per_img=max_per_img)
    overrides = VARIANTS[variant] | dict(test_cfg=test_cfg, previous_class_counts=previous_class_counts)
    model = tiny.build_tiny_detector(overrides, classes=CLASSES[:class_count]).eval()
    if model.roi_head.scorer:
        feature_mean = model.extract_backbone_maps(tiny.build_batch([])[0])[0].mean((0, 2, 3))
        model.roi_head.scorer.class_means.normal_(std=0.5).add_(feature_mean)
    return model


@pytest.mark.parametrize("max_per_img", [6, 1000])
@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_forward_after_repeated_additions_never_raises_old_scores(variant, max_per_img):
    images, _ = tiny.build_batch([], [], [])
    old_model, compared_count = build_model(variant, 2, [], max_per_img), 0
    for class_count, previous_class_counts in [(3, [2]), (5, [2, 3])]:
        model = build_model(variant, class_count, previous_class_counts, max_per_img)
        transfer_base_weights(model, old_model.state_dict(), old_model.classes, [], Path("old"))
        for before, after in zip(tiny.detect(old_model, images), tiny.detect(model, images), strict=True):
            (old_boxes, old_scores, old_labels), (boxes, scores, labels) = before, after
            is_old = labels < len(old_model.classes)
            assert len(scores) <= max_per_img and (scores.diff() <= 0).all()
            if max_per_img == 1000:
                assert is_old.sum() == len(old_scores)
            for box, score, label in zip(boxes[is_old], scores[is_old], labels[is_old], strict=True):
                (old_score,) = old_scores[((old_boxes - box).abs().amax(1) < 1e-3) & (old_labels == label)]
                assert score <= old_score + 1e-5
                if max_per_img == 1000 and not (iou(box, boxes[~is_old]) > 0.5).any():
                    assert abs(score - old_score) < 1e-5
                compared_count += 1
        old_model = model
    assert compared_count > 0


def test_select_incremental_detections_lowers_only_boxes_that_a_new_class_wins():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50]])[:, None]
    old_scores = torch.tensor([[0.8], [0.7], [0.1]])
    joint_scores = torch.tensor([[0.2, 0.75], [0.6, 0.3], [0.5, 0.0]])
    cfg = ConfigDict(score_thr=0.01, nms=dict(iou_threshold=0.5), max_per_img=10)
    increments = [(boxes, old_scores), (boxes.expand(-1, 2, -1), joint_scores)]
    selected_boxes, scores, labels = select_incremental_detections(increments, cfg)
    assert scores.tolist() == pytest.approx([0.75, 0.7, 0.3, 0.2, 0.1])
    assert labels.tolist() == [1, 0, 1, 0, 0]
    assert selected_boxes[:, 0].tolist() == [0, 20, 20, 0, 40]


@pytest.mark.parametrize("counts", [[0], [3], [2, 1], [1.5]])
def test_detector_invalid_previous_class_counts_are_rejected(counts):
    with pytest.raises(UserError, match="previous_class_counts"):
        tiny.build_tiny_detector({"previous_class_counts": counts})
