"""Tiling, merging and the choice of scale, on a stand-in detector whose correct output is known."""

from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData

from mmfsod.data.records import Detections
from mmfsod.data.tiles import OVERLAP, compute_tile_windows
from mmfsod.errors import UserError
from mmfsod.evaluation.matching import pairwise_iou
from mmfsod.inference import tiled
from mmfsod.inference.limits import get_limits
from mmfsod.inference.probes import measure_sharpness
from mmfsod.inference.scale import MIN_SHARPNESS
from mmfsod.storage.model_file import ModelInfo


class BlobDetector:
    """Detects red blobs whose long side at the input is within `sides`, one for every three proposals."""

    device = torch.device("cpu")

    def __init__(self, sides=(12, 1000)):
        self.sides, self.batch_sizes = sides, []

    def autocast(self):
        return torch.autocast("cpu", enabled=False)

    def extract_feat(self, images, samples):
        assert len({image.shape for image in images}) == 1
        self.batch_sizes.append(len(images))

    def predict(self, images, samples, *, maps, proposal_count, max_detections):
        for image, sample in zip(images, samples, strict=True):
            stats = cv2.connectedComponentsWithStats((image[0] > 128).numpy().astype(np.uint8))[2][1:, :4]
            stats = stats[(stats[:, 2:].max(1) >= self.sides[0]) & (stats[:, 2:].max(1) <= self.sides[1])]
            stats = stats[: min(proposal_count // 3, max_detections)]
            boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:]]) / np.tile(sample.scale_factor, 2)
            boxes = torch.tensor(boxes, dtype=torch.float32)
            labels = torch.zeros(len(boxes), dtype=torch.long)
            sample.pred_instances = InstanceData(bboxes=boxes, scores=labels + 0.8, labels=labels)
            sample.proposals = InstanceData(bboxes=boxes)
        return samples


def make_info(side=200, max_per_img=100, **provenance):
    """A model that was trained on `side` x `side` images with objects of 30 pixels."""
    statistics = dict(image_sides=[side, side], relative_box_sides={"blob": 30 / side}, max_image_boxes=5)
    test_cfg = dict(rpn=dict(max_per_img=300), rcnn=dict(max_per_img=max_per_img))
    provenance = dict(label_statistics=statistics) | provenance
    return ModelInfo(["blob"], dict(test_cfg=test_cfg), dict(long_side=200), provenance, score_thr=0.3)


def render_boxes(boxes, width, height):
    pixels = np.random.default_rng(0).integers(0, 100, (height, width, 3), np.uint8)
    pixels[..., 1] *= 2
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2, 0] = 255
    return pixels


def make_grid(count, pitch, side):
    return np.array([(x, y, x, y) for x in range(count) for y in range(count)]) * pitch + [
        5,
        5,
        5 + side,
        5 + side,
    ]


def detect(pixels, model=None, info=None, **options):
    (result,) = tiled.detect_arrays(model or BlobDetector(), info or make_info(), [pixels], **options)
    return result


def assert_each_box_once(result, boxes):
    assert len(result.detections.boxes) == len(boxes)
    assert pairwise_iou(np.asarray(boxes), result.detections.boxes).max(1).min() > 0.7


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(32, 1000))
def test_tile_windows_any_size_cover_the_image_with_overlap(width, height, tile_size):
    windows = compute_tile_windows(width, height, tile_size)
    (shape,) = np.unique(windows[:, 2:] - windows[:, :2], axis=0)
    assert shape.max() <= tile_size
    for axis, length in enumerate([width, height]):
        starts = np.unique(windows[:, axis])
        assert (starts[0], starts[-1] + shape[axis]) == (0, length)
        assert (np.diff(starts) <= shape[axis] - int(OVERLAP * tile_size) + 1).all()


@given(st.integers(0, 600), st.integers(0, 400), st.integers(20, 700), st.integers(20, 500))
def test_detect_arrays_object_of_any_size_and_position_is_whole_and_single(x, y, width, height):
    box = (x, y, x + width, y + height)
    assert_each_box_once(detect(render_boxes([box], 1300, 900), tile=200), [box])


def test_detect_arrays_long_object_missed_by_whole_view_is_stitched():
    boxes = [(30, 150, 870, 180), (300, 300, 700, 700)]
    model = BlobDetector()
    predict = model.predict

    def predict_tiles_only(images, samples, **limits):
        model.sides = (12, 1000) if max(samples[0].ori_shape) <= 200 else (0, 0)
        return predict(images, samples, **limits)

    model.predict = predict_tiles_only
    assert_each_box_once(detect(render_boxes(boxes, 900, 900), model, tile=200), boxes)


@pytest.mark.parametrize("count", [1, 12])
def test_detect_arrays_large_scene_is_tiled_at_learned_scale(count):
    boxes = make_grid(count, 80, 30) + 15
    pixels = render_boxes(boxes, 1000, 1000)
    result = detect(pixels)
    assert result.tile_size == 200
    assert_each_box_once(result, boxes)
    assert not len(detect(pixels, tile="off").detections.boxes)


def test_detect_arrays_enlarged_scene_gets_larger_tiles():
    boxes = make_grid(9, 110, 30) + 15
    pixels = cv2.resize(render_boxes(boxes, 1000, 1000), None, fx=3, fy=3)
    result = detect(pixels, BlobDetector((22, 50)))
    assert 400 < result.tile_size < 800
    assert_each_box_once(result, 3 * boxes)


@pytest.mark.parametrize("factor", [1, 3])
@pytest.mark.parametrize("provenance", [{}, {"label_statistics": {}}])
def test_detect_arrays_ordinary_or_enlarged_image_runs_one_view(factor, provenance):
    boxes, model = make_grid(3, 60, 30), BlobDetector()
    pixels = cv2.resize(cv2.blur(render_boxes(boxes, 200, 200), (3, 3)), None, fx=factor, fy=factor)
    result = detect(pixels, model, make_info(**provenance))
    assert (result.tile_size, model.batch_sizes) == (None, [1])
    assert_each_box_once(result, factor * boxes)


def test_detect_arrays_sharp_high_resolution_image_is_not_tiled():
    boxes = make_grid(3, 240, 120)
    result = detect(render_boxes(boxes, 800, 800))
    assert result.tile_size is None
    assert_each_box_once(result, boxes)


@pytest.mark.parametrize(("factor", "tile_size"), [(1, 200), (3, 600)])
def test_detect_arrays_model_trained_on_tiles_follows_the_resolution(factor, tile_size):
    boxes = make_grid(6, 100, 30) + 15
    pixels = cv2.resize(render_boxes(boxes, 600, 600), None, fx=factor, fy=factor)
    result = detect(pixels, BlobDetector((20, 50)), make_info(600, tile_size=200))
    assert result.tile_size == tile_size
    assert_each_box_once(result, factor * boxes)


def test_detect_arrays_crowd_gets_more_proposals_from_one_backbone_pass():
    boxes, model = make_grid(19, 10, 6), BlobDetector((3, 1000))
    assert_each_box_once(detect(render_boxes(boxes, 200, 200), model), boxes)
    assert model.batch_sizes == [1]


@pytest.mark.parametrize("tile", ["off", 100])
def test_detect_arrays_explicit_max_per_img_is_honored(tile):
    pixels = render_boxes(make_grid(5, 40, 15), 200, 200)
    assert len(detect(pixels, info=make_info(max_per_img=7), tile=tile).detections.boxes) == 7


def test_detect_arrays_batches_equal_single_images(monkeypatch):
    images = [render_boxes(make_grid(n, 10, 6), 200, 200 - n % 2 * 20) for n in (2, 16, 3, 4, 5)]
    expected = [detect(pixels, BlobDetector((3, 1000))) for pixels in images]
    monkeypatch.setattr(tiled, "get_batch_size", lambda _: 4)
    model = BlobDetector((3, 1000))
    np.testing.assert_equal(list(tiled.detect_arrays(model, make_info(), iter(images))), expected)
    assert sorted(model.batch_sizes) == [1, 1, 3]


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2)])
def test_detect_arrays_extreme_shape_gives_no_detection(size):
    assert not len(detect(render_boxes([], *size)).detections.boxes)


@pytest.mark.parametrize("tile", [0, -5, 31, 200.5, "on", None, True])
def test_detect_arrays_invalid_tile_raises(tile):
    with pytest.raises(UserError, match="auto, off, or a number"):
        tiled.detect_arrays(SimpleNamespace(), make_info(), [], tile=tile)


def test_get_limits_added_classes_keep_the_first_models_limits():
    first = make_info()
    extended = make_info(label_statistics=dict(max_image_boxes=500), base=first.provenance)
    assert get_limits(extended).proposal_count >= 3000
    extended.model["previous_class_counts"] = [1]
    assert get_limits(extended) == get_limits(first)


@pytest.mark.parametrize("side", [150, 200, 990])
def test_manual_onnx_tiling_example_gives_each_object_once(side):
    page = (Path(__file__).parents[2] / "docs" / "large-images.md").read_text(encoding="utf-8")
    exec(page.split("```python")[1].split("```")[0], namespace := {})
    session = SimpleNamespace(
        run=lambda _, inputs: detect(inputs["image"], BlobDetector((1, 1000))).detections
    )
    boxes = make_grid(side // 45, 45, 30)
    rows = list(namespace["detect_in_tiles"](session, render_boxes(boxes, side, side), 200, 0.3))
    assert_each_box_once(
        SimpleNamespace(detections=Detections(*map(np.array, zip(*rows, strict=True)))), boxes
    )


def test_detect_arrays_blank_tiles_are_skipped():
    pixels, model = np.full((1000, 1000, 3), 50, np.uint8), BlobDetector()
    pixels[20:50, 20:50] = 255
    assert_each_box_once(detect(pixels, model, tile=200), [(20, 20, 50, 50)])
    assert model.batch_sizes == [1, 1]


def test_measure_sharpness_partly_defocused_image_is_sharp_until_enlarged():
    pixels = cv2.resize(render_boxes(make_grid(5, 100, 60), 600, 600), None, fx=1.2, fy=1.2)
    pixels[200:] = cv2.blur(pixels[200:], (9, 9))
    enlarged = cv2.resize(cv2.blur(pixels, (2, 2)), None, fx=3, fy=3)
    windows = np.array([[300, 300, 600, 600]])
    assert measure_sharpness(pixels, windows, 1) > MIN_SHARPNESS > measure_sharpness(enlarged, windows, 1)
