from unittest.mock import patch

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from mmfsod.errors import UserError
from mmfsod.ops import nms, precision
from mmfsod.ops.attention import attention
from mmfsod.ops.boxes import iou
from mmfsod.ops.nms import compute_max_containment, grouped_nms


def sample_boxes(count, device):
    torch.manual_seed(count)
    corner = torch.rand(count, 2) * 40
    return torch.cat([corner, corner + torch.rand(count, 2) * 40 + 1], 1).to(device)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
def test_attention_matches_torch(dtype, tolerance, device):
    torch.manual_seed(0)
    qkv = torch.randn(3, 2, 3, 11, 8, device=device, requires_grad=True)
    actual = attention(*qkv.to(dtype)).float()
    expected = torch.cat(F.scaled_dot_product_attention(*qkv).unbind(1), dim=-1)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(result, qkv, upstream) for result in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)


def test_iou_matches_torchvision_and_is_zero_for_points(device):
    first, second = sample_boxes(5, device), sample_boxes(7, device)
    torch.testing.assert_close(iou(first[:, None], second[None]), torchvision.ops.box_iou(first, second))
    assert iou(torch.ones(4), torch.ones(4)) == 0


def build_nms_case(count, threshold, device):
    """Return boxes, scores and groups, and the indices that a reference NMS loop keeps."""
    boxes = sample_boxes(count, device)
    scores, groups = torch.rand(count).to(device), torch.randint(3, (count,)).to(device)
    overlaps = ((torchvision.ops.box_iou(boxes, boxes) > threshold) & (groups[:, None] == groups)).tolist()
    expected = []
    for index in scores.argsort(descending=True).tolist():
        if not any(overlaps[index][other] for other in expected):
            expected.append(index)
    return (boxes, scores, groups), expected


def test_grouped_nms_matches_reference_loop(device):
    inputs, expected = build_nms_case(60, 0.3, device)
    assert 20 < len(expected) < 60
    assert grouped_nms(*inputs, 0.3, 20).tolist() == expected[:20]


@given(
    count=st.integers(0, 200),
    limit=st.integers(1, 40),
    threshold=st.sampled_from([0.05, 0.3, 0.7]),
    chunk_size=st.sampled_from([1, 50, nms.MIN_CHUNK_SIZE]),
)
def test_grouped_nms_in_chunks_matches_reference_loop(count, limit, threshold, chunk_size, device):
    inputs, expected = build_nms_case(count, threshold, device)
    with patch.object(nms, "MIN_CHUNK_SIZE", chunk_size):
        assert grouped_nms(*inputs, threshold, limit).tolist() == expected[:limit]


def test_max_containment_counts_only_higher_scores_in_group():
    boxes = torch.tensor([[0.0, 0, 10, 10], [2, 2, 4, 4], [5, 0, 15, 10], [2, 2, 4, 4]])
    scores, groups = torch.tensor([0.9, 0.8, 0.7, 0.6]), torch.tensor([0, 0, 0, 1])
    assert compute_max_containment(boxes, scores, groups).tolist() == [0, 1, 0.5, 0]
    assert compute_max_containment(boxes[:0], scores[:0], groups[:0]).tolist() == []


@pytest.mark.parametrize(
    ("setting", "device_type", "native", "expected"),
    [
        ("auto", "cpu", True, torch.bfloat16),
        ("auto", "cpu", False, torch.float32),
        ("amp", "cpu", False, torch.float32),
        ("float32", "cpu", True, torch.float32),
        ("auto", "cuda", False, torch.float32),
        ("amp", "cuda", False, torch.float16),
        ("amp", "cuda", True, torch.bfloat16),
    ],
)
def test_select_compute_dtype_uses_bfloat16_only_if_native(
    setting, device_type, native, expected, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    assert precision.select_compute_dtype(setting, torch.device(device_type)) == expected


def test_select_compute_dtype_unknown_precision_raises():
    with pytest.raises(UserError, match="auto, amp, float32"):
        precision.select_compute_dtype("half", torch.device("cpu"))


def test_autocast_weight_first_used_without_grad_gets_gradient(device):
    layer, inputs = torch.nn.Linear(2, 2, device=device), torch.ones(1, 2, device=device)
    with precision.autocast(device, torch.bfloat16):
        with torch.no_grad():
            layer(inputs)
        layer(inputs).sum().backward()
    assert layer.weight.grad.abs().sum() > 0
