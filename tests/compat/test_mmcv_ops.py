"""The replacements for mmcv's compiled ops, and the checkpoint loader."""

import math
import pickle

import papers
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from mmfsod.ops.nms import apply_nms

# isort: split
import mmcv.ops
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader


def compute_reference_soft_nms(boxes, scores, groups, method):
    remaining, results = dict(enumerate(scores)), []
    while remaining:
        best = max(remaining, key=remaining.get)
        results.append((best, remaining.pop(best)))
        for index in list(remaining):
            iou = papers.iou(boxes[best], boxes[index]) * (groups[best] == groups[index])
            weights = dict(gaussian=math.exp(-(iou**2) / 0.5), linear=1 - iou * (iou >= 0.3), naive=iou < 0.3)
            remaining[index] *= weights[method]
            if remaining[index] < 0.05:
                del remaining[index]
    return results


@given(
    count=st.integers(1, 25),
    method=st.sampled_from(["linear", "gaussian", "naive"]),
    limit=st.integers(1, 30),
)
def test_soft_nms_matches_reference_loop(count, method, limit):
    torch.manual_seed(count)
    corners, scores, groups = torch.rand(count, 2) * 20, torch.rand(count), torch.randint(2, (count,))
    boxes = torch.cat([corners, corners + 5 + torch.rand(count, 2) * 20], 1)
    indices, expected = zip(
        *compute_reference_soft_nms(boxes.tolist(), scores.tolist(), groups.tolist(), method), strict=True
    )
    cfg = dict(type="soft_nms", iou_threshold=0.3, method=method, min_score=0.05)
    actual_indices, actual = apply_nms(boxes, scores, groups, cfg, limit)
    assert actual_indices.tolist() == list(indices[:limit])
    assert actual.tolist() == pytest.approx(expected[:limit], abs=1e-5)
    detections, actual_indices = mmcv.ops.batched_nms(boxes, scores, groups, cfg)
    assert actual_indices.tolist() == list(indices) and detections[:, 4].tolist() == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("aligned", [True, False])
def test_mmcv_roi_align_matches_torchvision(aligned, device):
    torch.manual_seed(0)
    maps = torch.randn(2, 3, 9, 11, device=device, requires_grad=True)
    rois = maps.new_tensor([[1, 2, 3, 30, 25], [0, -4, 0, 9, 50]])
    actual = mmcv.ops.RoIAlign((2, 3), 0.25, aligned=aligned)(maps, rois)
    expected = torchvision.ops.roi_align(maps, rois, (2, 3), 0.25, aligned=aligned)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, maps, upstream) for output in (actual, expected))
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_checkpoint_loader_restores_logs_and_rejects_other_objects(is_zip, tmp_path):
    path = str(tmp_path / "checkpoint.pth")
    torch.save({"log": HistoryBuffer([1.0, 3.0], [1, 1])}, path, _use_new_zipfile_serialization=is_zip)
    assert CheckpointLoader.load_checkpoint(path)["log"].mean() == 2
    torch.save({"path": tmp_path}, path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(pickle.UnpicklingError):
        CheckpointLoader.load_checkpoint(path)
