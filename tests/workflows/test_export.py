import hashlib
import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from own_data import TINY_VIT
from PIL import Image
from torch.nn import functional as F

from mmfsod import FewShotDetector
from mmfsod.cli import main
from mmfsod.compat import tracing
from mmfsod.config.loader import load_config
from mmfsod.data.formats.coco import read_coco_json
from mmfsod.engine.initialization import initialize_model
from mmfsod.errors import UserError
from mmfsod.inference import onnx_export
from mmfsod.ops.resize import resize_like_opencv
from mmfsod.storage.model_file import save_model

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

SHAPES = [(96, 128), (301, 203), (57, 400), (112, 112), (85, 113), (40, 23)]
SMALL = {"test_size": dict(long_side=160, short_side=100), "model.test_cfg.rpn.max_per_img": 30}
OTHER_MODELS = {
    "htrpn_r18_voc_base": {
        "model.backbone.pretrained": None,
        "model.backbone.width": 8,
        "model.backbone.norm": "group",
    },
    "imted_vit-s_voc_base": TINY_VIT | {"model.roi_head.bbox_head.decoder": dict(width=16, depth=1, heads=2)},
    "proto_dinov2-s_voc_base": TINY_VIT | {"model.roi_head.scorer": None, "test_size": dict(long_side=154)},
}
sizes = st.tuples(st.integers(1, 70), st.integers(1, 70))


def build_untrained_detector(recipe, overrides, directory):
    model, info = initialize_model(load_config(recipe, SMALL | overrides), ["a", "b"], None)
    if model.scorer:
        model.scorer.class_means.normal_()
    save_model(directory / "model.safetensors", model.state_dict(), info)
    return FewShotDetector.load(directory, precision="float32")


def assert_same_detections(detector, session, shapes=SHAPES):
    # A GPU's float32 convolutions have lower precision.
    detector.model.move_to_device(torch.device("cpu"), "float32")
    for height, width in shapes:
        colors = np.random.default_rng(height).integers(0, 256, (9, 9, 3), np.uint8)
        image = cv2.resize(colors, (width, height))
        expected = detector.predict(image, 0, tile="off")
        boxes, scores, labels = session.run(None, {"image": image})
        assert len(scores) == len(expected.scores) > 0
        np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
        # Scores that tie may swap order.
        distance = np.abs(expected.boxes[:, None] - boxes).max(2) + (expected.labels[:, None] != labels)
        assert distance.min(1).max() < 0.02


def test_export_fitted_model_matches_pytorch(detector, tmp_path, recwarn):
    command = ["export", str(detector.path.parent), "--out", f"{tmp_path}/m.onnx"]
    assert main(command) == 0
    assert [str(warning.message) for warning in recwarn] == []
    assert main(command) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["red", "green"]
    graph_bytes = onnx.load(tmp_path / "m.onnx").graph.SerializeToString()
    assert metadata["graph_sha256"] == hashlib.sha256(graph_bytes).hexdigest()
    assert float(metadata["score_thr"]) == detector.info.score_thr
    assert_same_detections(detector, session)


@pytest.mark.parametrize("recipe", OTHER_MODELS)
def test_export_other_architectures_match_pytorch(recipe, tmp_path):
    detector = build_untrained_detector(recipe, OTHER_MODELS[recipe], tmp_path)
    assert_same_detections(detector, onnxruntime.InferenceSession(detector.export()))


@pytest.mark.parametrize("classes", [["a"], ["a", "b", "c"]])
@pytest.mark.parametrize(
    ("recipe", "mirror"), [("proto_dinov2-s_voc_base", None), ("proto_dinov2-b_voc", True)]
)
def test_export_matcher_and_mirror_match_pytorch(recipe, mirror, classes, tmp_path):
    overrides = SMALL | TINY_VIT | {"test_size": dict(long_side=154)}
    model, info = initialize_model(load_config(recipe, overrides), classes, None)
    assert model.test_cfg.get("mirror") is mirror
    model.roi_head.scorer.class_means.normal_()
    save_model(tmp_path / "model.safetensors", model.state_dict(), info)
    detector = FewShotDetector.load(tmp_path, precision="float32")
    assert_same_detections(detector, onnxruntime.InferenceSession(detector.export()))


@pytest.mark.parametrize("recipe", ["proto_dinov2-s_voc_base", "proto_dinov2-b_voc"])
def test_export_image_without_detections_gives_empty_outputs(recipe, tmp_path):
    detector = build_untrained_detector(recipe, TINY_VIT | {"model.test_cfg.rcnn.score_thr": 1}, tmp_path)
    outputs = onnxruntime.InferenceSession(detector.export()).run(
        None, {"image": np.zeros((50, 60, 3), np.uint8)}
    )
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


def test_export_mismatching_graph_writes_no_file(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "resize_like_opencv", lambda *args: resize_like_opencv(*args).flip(1))
    with pytest.raises(UserError, match="other detections"):
        detector.export(tmp_path / "m.onnx")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("precision", "data_type"), [("fp16", "FLOAT16"), ("int8", "INT8")])
def test_export_reduced_precision_converts_large_weights(precision, data_type, detector, command, tmp_path):
    log = command("export", detector.path, "--precision", precision, "--out", tmp_path / "m.onnx").err
    assert "boxes in 4 images agree with float32" in log
    proto = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(proto, full_check=True)
    # The 4-D tensor with one output channel is the position embedding.
    weights = [t for t in proto.graph.initializer if np.prod(t.dims) >= 2**17 and t.dims[0] > 1]
    assert {onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in weights} == {data_type}
    image = np.asarray(Image.open(read_coco_json(detector.path.with_name("shots.json")).records[0].path))
    _, scores, _ = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"image": image})
    np.testing.assert_allclose(scores[:3], detector.predict(image, 0, tile="off").scores[:3], atol=0.03)


def test_export_damaging_conversion_writes_no_file(detector, scenes, tmp_path, monkeypatch):
    from mmfsod.inference import onnx_precision

    def negate_weight(node, initializers):
        initializers[node.input[1]] = -initializers[node.input[1]]
        return [node]

    monkeypatch.setattr(onnx_precision, "_convert_layer_to_int8", negate_weight)
    with pytest.raises(UserError, match="in 1 images agree with float32, so the graph was not kept"):
        detector.export(tmp_path / "m.onnx", precision="int8", images=scenes / "0.png")
    assert not any(tmp_path.iterdir())


def test_export_fixed_size_accepts_only_that_size(detector, command, tmp_path):
    detector.path.copy_into(tmp_path)
    command("export", tmp_path, "--size", "203x301")
    session = onnxruntime.InferenceSession(tmp_path / "model.203x301.onnx")
    assert session.get_inputs()[0].shape == [301, 203, 3]
    assert_same_detections(detector, session, [(301, 203)])
    # Without shots.json, the check falls back to synthetic images.
    assert "in 3 images" in command("export", tmp_path, "--size", "64", "--precision", "fp16").err
    assert (tmp_path / "model.64x64.fp16.onnx").is_file()


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (dict(precision="int4"), "choose one of"),
        (dict(size=0), "from 1 to 8192"),
        (dict(size=(640, 480, 3)), "a width and a height"),
        (dict(size="640"), "a width and a height"),
        (dict(images="images"), "Leave it out"),
        (dict(precision="int8", images="missing"), "no image"),
    ],
)
def test_export_invalid_option_raises_user_error(options, pattern, detector, tmp_path):
    with pytest.raises(UserError, match=pattern):
        detector.export(tmp_path / "m.onnx", **options)


@given(sizes, sizes, st.booleans())
@example((40, 60), (20, 30), True)
@example((27, 61), (28, 56), True)
def test_resize_like_opencv_any_size_matches_opencv(source, target, area):
    image = np.random.default_rng(0).integers(0, 256, (*source, 3), np.uint8)
    expected = cv2.resize(image, target[::-1], interpolation=cv2.INTER_AREA if area else cv2.INTER_LINEAR)
    error = np.abs(resize_like_opencv(*map(torch.tensor, (image, source, target, area))).numpy() - expected)
    # An average that ends in exactly one half may round either way.
    assert error.max() <= 1
    assert error.mean() < 0.1


@given(sizes, st.booleans())
@example((1, 12), True)
@example((12, 1), True)
def test_traceable_interpolate_bicubic_matches_torch(size, as_in_timm):
    maps = torch.randn(1, 37, 37, 8, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
    factors = [(side + 0.1) / 37 for side in size]
    options = dict(size=size, antialias=True) if as_in_timm else dict(scale_factor=factors)
    with tracing.TraceableCalls():
        actual = F.interpolate(maps, mode="bicubic", **options)
    torch.testing.assert_close(actual, F.interpolate(maps, mode="bicubic", **options), atol=1e-4, rtol=0)
