import pytest
import timm
import tiny
import torch

from mmfsod.config.loader import load_config
from mmfsod.errors import UserError
from mmfsod.storage.builder import build_detector

BATCHES = {
    "no box at all": ([], []),
    "one image without a box": ([(1, 8, 8, 30, 30)], []),
    "one label": ([(0, 4, 4, 22, 20), (0, 30, 10, 60, 44)], [(0, 8, 16, 40, 46)]),
    "a box of one pixel": ([(2, 5, 5, 6, 6)],),
}


def assert_trains(model, images, samples):
    """Every parameter must be in the graph, or the ranks of a distributed run would fall out of step."""
    losses = model(images, samples, mode="loss")
    assert all(value.dtype == torch.float32 and value.isfinite() for value in losses.values()), losses
    sum(value for name, value in losses.items() if name.startswith("loss")).backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert [
        name for name, gradient in trained.items() if gradient is None or not gradient.isfinite().all()
    ] == []
    return losses


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", BATCHES)
def test_loss_edge_case_batches_give_finite_gradients(name, dtype, device):
    model = tiny.build_tiny_detector(device=device)
    model.compute_dtype = dtype
    assert_trains(model, *tiny.build_batch(*BATCHES[name]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", BATCHES)
def test_proto_loss_edge_case_batches_give_finite_gradients(name, dtype, device, tiny_project):
    cfg = load_config(tiny_project / "proto_base.py", {"model.frozen": []})
    cfg = cfg.replace({"model.roi_head.scorer.outline_weight": 1})  # As in `fit`.
    model = build_detector(cfg.model, list(tiny.COLORS))
    model.move_to_device(device)
    model.compute_dtype = dtype
    assert_trains(model, *tiny.build_batch(*BATCHES[name]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("threshold", "negatives_left"), [(0.05, True), (0.0, False)])
def test_loss_levels_without_negatives_is_finite(threshold, negatives_left, dtype, device):
    """Every anchor of the coarsest level overlaps this box by over 0.05."""
    model = tiny.build_tiny_detector({"train_cfg.rpn.assigner.neg_iou_thr": threshold}, device)
    model.compute_dtype = dtype
    losses = assert_trains(model, *tiny.build_batch([(0, 0, 0, 64, 48)]))
    assert bool(losses["anchors_negative"] + losses["anchors_potential"]) == negatives_left


def test_detector_without_proposals_trains_and_detects_nothing(device):
    overrides = {"train_cfg.rpn_proposal.min_bbox_size": 99, "test_cfg.rpn.min_bbox_size": 99}
    model = tiny.build_tiny_detector(overrides, device)
    assert_trains(model, *tiny.build_batch([]))
    assert len(model(*tiny.build_batch([]), mode="predict")[0].pred_instances) == 0


@torch.no_grad()
def test_predictions_are_independent_of_other_batch_images(device):
    model = tiny.build_tiny_detector({"rpn_head.rank_by": "max"}, device).eval()
    images, _ = tiny.build_batch([], [], [])
    together = model.rpn_head.propose(model.extract_feat(images), model.test_cfg.rpn)
    assert not torch.equal(together.boxes[0], together.boxes[1])
    for index, detections in enumerate(tiny.detect(model, images)):
        alone = model.rpn_head.propose(model.extract_feat([images[index]]), model.test_cfg.rpn)
        proposals = together.boxes[index, together.valid[index]]
        torch.testing.assert_close(proposals, alone.boxes[alone.valid], atol=1e-3, rtol=0)
        torch.testing.assert_close(detections, tiny.detect(model, [images[index]])[0], atol=1e-3, rtol=0)


@torch.no_grad()
def test_predict_returns_original_image_coordinates():
    model, (images, (sample,)) = tiny.build_tiny_detector().eval(), tiny.build_batch([])
    resized = tiny.detect(model, images)[0][0]
    sample.set_metainfo(dict(ori_shape=(96, 256), scale_factor=(0.25, 0.5)))
    original = model(images, [sample], mode="predict")[0].pred_instances.bboxes
    torch.testing.assert_close(original, resized * torch.tensor([4, 2, 4, 2]))


def test_frozen_modules_stay_in_eval_mode_without_gradients():
    model = tiny.build_tiny_detector({"frozen": ["backbone", "roi_head.bbox_head.shared_fcs"]}).train()
    assert not model.backbone.training and model.neck.training
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    assert frozen == {n for n, _ in model.named_parameters() if n.startswith("backbone") or "shared_fcs" in n}
    with pytest.raises(UserError, match="bakbone"):
        tiny.build_tiny_detector({"frozen": ["bakbone"]})


@torch.no_grad()
def test_vit_backbone_matches_timm(device):
    backbone, settings = tiny.build_tiny_detector(device=device).backbone, tiny.MODEL["backbone"]
    stock = timm.create_model(settings["arch"], num_classes=0, dynamic_img_size=True, **settings["overrides"])
    stock.to(device).load_state_dict(backbone.vit.state_dict())
    images = torch.randn(2, 3, 24, 56, device=device)
    expected = stock.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    torch.testing.assert_close(list(backbone(images)), expected, atol=1e-4, rtol=1e-4)
