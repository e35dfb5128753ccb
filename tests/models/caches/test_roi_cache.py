import pytest
import tiny
import torch

from mmfsod.config.loader import load_config
from mmfsod.errors import UserError
from mmfsod.inference.predictor import move_model_to_device
from mmfsod.models.caches.roi_cache import CACHED_MODULES, RoICache

OBJECTS = [(0, 4, 4, 22, 20), (2, 30, 10, 60, 44)], [(1, 8, 16, 40, 46)], []
TFA = {
    "frozen": sorted(CACHED_MODULES),
    "roi_head": dict(
        type="BatchedRoIHead",
        bbox_roi_extractor=tiny.MODEL["roi_head"]["bbox_roi_extractor"],
        bbox_head=dict(tiny.MODEL["roi_head"]["bbox_head"], cls_predictor_cfg=dict(type="NormedLinear")),
    ),
}


def build_tfa_detector(max_gb=None, device="cpu", overrides=None):
    """`runs` collects the backbone's calls."""
    model = tiny.build_tiny_detector(TFA | (overrides or {}), device).train()
    model.roi_cache, model.runs = None if max_gb is None else RoICache(max_gb), []
    model.backbone.register_forward_hook(lambda *_: model.runs.append(1))
    return model


def compute_step(model, images, samples, seed=0):
    torch.manual_seed(seed)
    losses = model(images, samples, mode="loss")
    return losses, torch.autograd.grad(
        sum(losses.values()), [p for p in model.parameters() if p.requires_grad]
    )


@pytest.mark.parametrize("proposals", [12, 1000], ids=["equal counts", "padded"])
def test_roi_cache_matches_uncached_losses_and_gradients(proposals, device):
    overrides = {"train_cfg.rpn_proposal.max_per_img": proposals}
    baseline, cached = build_tfa_detector(None, device, overrides), build_tfa_detector(1, device, overrides)
    batch, losses = tiny.build_batch(*OBJECTS), set()
    for seed in range(3):
        result = compute_step(cached, *batch, seed)
        torch.testing.assert_close(result, compute_step(baseline, *batch, seed), atol=1e-4, rtol=1e-4)
        losses.add(result[0]["loss_cls"].item())
    assert len(cached.runs) == len(OBJECTS) and len(losses) == 3


@pytest.mark.parametrize("change", ["pixel", "box", "label"])
def test_roi_cache_changed_input_is_not_stale(change):
    model, (images, samples) = build_tfa_detector(1), tiny.build_batch(OBJECTS[0])
    compute_step(model, images, samples)
    if change == "pixel":
        images[0][1, 7, 9] ^= 128
    elif change == "box":
        samples[0].gt_instances.bboxes[0, 2] += 9
    else:
        samples[0].gt_instances.labels[0] = 1
    torch.testing.assert_close(
        compute_step(model, images, samples),
        compute_step(build_tfa_detector(1), images, samples),
        atol=0,
        rtol=0,
    )


def test_roi_cache_over_limit_gives_same_result():
    large, small, batch = build_tfa_detector(1), build_tfa_detector(1.5e-6), tiny.build_batch(*OBJECTS)
    for seed in range(2):
        torch.testing.assert_close(
            compute_step(small, *batch, seed), compute_step(large, *batch, seed), atol=0, rtol=0
        )
    sizes = [tensor.nbytes for view in small.roi_cache.views.values() for tensor in view]
    assert 0 < sum(sizes) <= 1500 and len(small.runs) == 4


def test_roi_cache_after_loading_weights_is_not_stale():
    cached, uncached, batch = build_tfa_detector(1), build_tfa_detector(), tiny.build_batch(*OBJECTS)
    compute_step(cached, *batch)
    for model in (cached, uncached):
        model.load_state_dict({name: tensor * 0.9 for name, tensor in model.state_dict().items()})
    torch.testing.assert_close(
        compute_step(cached, *batch), compute_step(uncached, *batch), atol=1e-4, rtol=1e-4
    )
    assert len(cached.roi_cache.views) == len(OBJECTS)


@pytest.mark.parametrize(
    ("overrides", "is_used"),
    [
        ({}, True),
        ({"frozen": ["backbone", "neck", "rpn_head"]}, False),
        ({"roi_head": tiny.MODEL["roi_head"]}, False),
    ],
)
def test_roi_cache_is_used_only_if_output_layers_alone_train(overrides, is_used):
    model = build_tfa_detector(overrides=overrides)
    move_model_to_device(model, roi_cache=load_config("tfa_r101_voc").roi_cache)
    assert (model.roi_cache is not None) == is_used


def test_roi_cache_invalid_setting_is_named():
    with pytest.raises(UserError, match="roi_cache is True"):
        load_config("tfa_r101_voc", {"roi_cache": True})
