import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.ops.roi_align import roi_align

STRIDES = [4, 8, 14]
EDGE_CASES = {
    "whole image": [0, 0, 56, 40],
    "across the border": [-20, -9, 30, 70],
    "outside": [200, 200, 260, 290],
    "just outside": [-9, -9, -1.5, -1.5],
    "tiny": [10.2, 10.2, 10.21, 10.23],
    "a point": [7, 7, 7, 7],
    "a line": [3, 5, 30, 5],
    "inside out": [30, 30, 10, 12],
    "huge": [-300, -300, 400, 400],
}


def build_pyramid(device="cpu"):
    torch.manual_seed(0)
    return [
        torch.randn(2, 3, *size, device=device, requires_grad=True) for size in [(10, 14), (5, 7), (1, 4)]
    ]


def compute_reference(maps, rois, levels, size, ratio):
    return torch.cat(
        [
            torchvision.ops.roi_align(maps[level], roi[None], size, 1 / STRIDES[level], ratio, aligned=True)
            for roi, level in zip(rois, levels.tolist(), strict=True)
        ]
    )


def assert_equals_torchvision(maps, rois, levels, size, ratio):
    results = (
        roi_align(maps, STRIDES, rois, levels, size, ratio),
        compute_reference(maps, rois, levels, size, ratio),
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    upstream = torch.randn_like(results[1])
    gradients = [torch.autograd.grad(result, maps, upstream, materialize_grads=True) for result in results]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("name", EDGE_CASES)
def test_roi_align_edge_case_boxes_match_torchvision(name, ratio, device):
    rois = torch.tensor([[image, *EDGE_CASES[name]] for image in (1.0, 0.0, 1.0)], device=device)
    assert_equals_torchvision(build_pyramid(device), rois, torch.arange(3, device=device), 7, ratio)


@given(seed=st.integers(0, 10**6), count=st.integers(1, 9), size=st.integers(1, 8), ratio=st.integers(0, 3))
def test_roi_align_random_boxes_match_torchvision(seed, count, size, ratio):
    maps = build_pyramid()
    torch.manual_seed(seed)
    corner = torch.rand(count, 2) * 80 - 20
    rois = torch.cat([torch.randint(2, (count, 1)), corner, corner + torch.rand(count, 2) ** 2 * 70], 1)
    assert_equals_torchvision(maps, rois, torch.randint(3, (count,)), size, ratio)


def test_roi_align_bfloat16_is_within_rounding_error(device):
    maps, levels = build_pyramid(device), torch.zeros(len(EDGE_CASES), dtype=torch.long, device=device)
    rois = torch.tensor([[1.0, *box] for box in EDGE_CASES.values()], device=device)
    pooled = roi_align([map_.bfloat16() for map_ in maps], STRIDES, rois, levels, 7)
    exact = compute_reference(maps, rois, levels, 7, 0)
    assert pooled.dtype == torch.bfloat16
    torch.testing.assert_close(pooled.float(), exact, atol=0.02, rtol=0.02)
    gradients = [torch.autograd.grad(result.sum(), maps[0])[0] for result in (pooled, exact)]
    torch.testing.assert_close(*gradients, atol=0.01, rtol=0.02)


def test_roi_align_without_boxes_returns_empty(device):
    rois = torch.empty(0, 5, device=device)
    assert roi_align(build_pyramid(device), STRIDES, rois, rois[:, 0].long(), 7).shape == (0, 3, 7, 7)
