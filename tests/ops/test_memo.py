"""Folded kernels and anchors are cached between calls, and are never stale."""

import pytest
import tiny
import torch

from mmfsod.models.backbones.resnet import ResNetBackbone
from mmfsod.models.roi_heads.bbox_heads import mae_decoder
from mmfsod.ops.memo import Memo


def build_resnet(device="cpu"):
    torch.manual_seed(0)
    return ResNetBackbone(18, width=8).to(device)


def train_step(model, images):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, fused=True)
    model(images)[-1].square().mean().backward()
    optimizer.step()


CHANGES = {
    "a fused step": train_step,
    "a statistic": lambda model, _: model.layer2[0].bn1.running_var.mul_(4),
    "loading": lambda model, _: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_folded_kernels_after_weight_change_are_recomputed(change, device):
    model, reference, images = (
        build_resnet(device),
        build_resnet(device),
        torch.randn(1, 3, 32, 32, device=device),
    )
    with torch.inference_mode():
        before = model(images)[-1]
    CHANGES[change](model, images)
    reference.load_state_dict(model.state_dict())
    with torch.inference_mode():
        after = model(images)[-1]
    assert not torch.allclose(after, before)
    torch.testing.assert_close(after, reference(images)[-1], atol=0, rtol=0)


@torch.no_grad()
def test_folded_kernels_after_precision_change_are_recomputed():
    model, images = build_resnet(), torch.randn(1, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(images)[-1].dtype == torch.bfloat16
    torch.testing.assert_close(model(images), build_resnet()(images), atol=0, rtol=0)


def test_memo_caches_unless_tensor_has_no_version():
    memo, tensor = Memo(lambda x, dtype: (x * 2).to(dtype)), torch.ones(2)
    assert memo(tensor, dtype=torch.half) is memo(tensor, dtype=torch.half)
    with torch.inference_mode():
        tensor = torch.ones(2)
        assert [memo(tensor.add_(1), dtype=torch.half)[0] for _ in range(2)] == [4, 6]


@torch.no_grad()
def test_anchors_after_size_change_are_recomputed():
    model = tiny.build_tiny_detector()
    for size in [(48, 64), (48, 64), (64, 48), (48, 64)]:
        maps = model.extract_feat(tiny.build_batch([], size=size)[0])
        expected = model.rpn_head.prior_generator.grid_priors(
            [m.shape[2:] for m in maps.pyramid], device="cpu"
        )
        torch.testing.assert_close(model.rpn_head.get_level_anchors(maps), expected, atol=0, rtol=0)


def test_mae_decoder_chunking_preserves_outputs_and_gradients(monkeypatch):
    torch.manual_seed(0)
    head = mae_decoder.MAEDecoderHead(8, dict(width=8, depth=1, heads=2), num_classes=2, roi_feat_size=2)
    features = torch.randn(7, 8, 2, 2)

    def run(chunk):
        monkeypatch.setattr(mae_decoder, "ROI_CHUNK_SIZE", chunk)
        outputs = torch.cat(head(features), dim=1)
        return outputs, torch.autograd.grad(outputs.square().sum(), list(head.parameters()))

    torch.testing.assert_close(run(3), run(7))
