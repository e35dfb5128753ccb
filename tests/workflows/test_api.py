import copy
import io
import json
import pickle
import tempfile
from itertools import count, islice

import numpy as np
import pytest
import torch
from own_data import QUICK, write_scenes
from PIL import Image

from mmfsod import FewShotDetector
from mmfsod.data.formats.coco import read_coco_json
from mmfsod.data.records import boxes_to_xyxy
from mmfsod.errors import UserError
from mmfsod.inference import result as result_module

PIXELS = np.zeros((96, 128, 3), np.uint8)
BOX = [[10, 10, 50, 50]]


def read_pixels(path):
    return np.array(Image.open(path))


def test_predict_every_input_type_gives_the_same_result(detector, scenes):
    path = scenes / "0.png"
    expected, content, tensor = (
        detector.predict(path, 0),
        path.read_bytes(),
        torch.from_numpy(read_pixels(path)),
    )
    written = io.BytesIO()
    written.write(content)
    channels_first = tensor.permute(2, 0, 1)
    images = [content, bytearray(content), written, tensor, channels_first, channels_first.float()]
    images += [(channels_first / 255).requires_grad_(), channels_first.bfloat16()]
    assert len(expected.boxes) > 2
    for image in images:
        np.testing.assert_equal(detector.predict(image, 0), expected)


def test_predict_iterable_gives_one_result_per_image_in_order(detector, scenes):
    paths = [scenes / f"{index}.png" for index in range(4)]
    expected, arrays = (
        [detector.predict(path, 0) for path in paths],
        np.stack([read_pixels(path) for path in paths]),
    )
    mixed = (str(paths[0]), paths[1].read_bytes(), Image.open(paths[2]), arrays[3])
    for images in (
        paths,
        iter(paths),
        np.array(paths),
        mixed,
        arrays,
        torch.from_numpy(arrays).permute(0, 3, 1, 2),
    ):
        results = detector.predict(images, 0)
        assert isinstance(results, list) and len(results) == 4
        for result, single in zip(results, expected, strict=True):
            np.testing.assert_allclose(result.scores, single.scores, atol=1e-4)
    assert detector.predict([]) == []


def test_predict_stream_endless_source_with_reused_buffer_keeps_each_frame(detector):
    def generate_frames():
        buffer = PIXELS.copy()
        for index in count():
            buffer[:] = index
            yield buffer

    results = list(islice(detector.predict_stream(generate_frames(), 1), 5))
    assert [result.plot().getpixel((0, 0))[0] for result in results] == [0, 1, 2, 3, 4]


def test_predict_classes_and_tile_equal_annotate(detector, scenes, tmp_path):
    options = dict(classes=["green"], tile=64)
    result = detector.predict(scenes / "0.png", 0, **options)
    detector.annotate(scenes / "0.png", tmp_path, 0, draw=False, **options)
    assert result.to_dicts("0.png") == json.loads((tmp_path / "predictions.json").read_text())
    assert set(result.labels) == {detector.classes.index("green")}
    assert (
        result.to_dicts() != detector.predict(scenes / "0.png", 0, classes=["green"], tile="off").to_dicts()
    )
    assert not list(tmp_path.glob("*.jpg"))


@pytest.mark.parametrize(
    ("image", "options", "pattern"),
    [
        (None, {}, "not NoneType"),
        ({"image": PIXELS}, {}, "not dict"),
        (io.StringIO("a"), {}, "not StringIO"),
        ([PIXELS, 5], {}, "Image 1: .* not int"),
        ([[PIXELS]], {}, "Image 0: .* not list"),
        (b"", {}, "^The file cannot be read"),
        ("missing.png", {}, "no image file at missing.png"),
        (".", {}, "call annotate"),
        (Image.new("RGB", (0, 0)), {}, "cannot be read"),
        (torch.zeros(5, 20, 20), {}, "shaped"),
        (torch.full((3, 20, 20), -2.0), {}, "normalization"),
        (PIXELS, {"score_thr": PIXELS}, "as a list"),
        (PIXELS, {"classes": ["blue"]}, "blue"),
        (PIXELS, {"tile": "large"}, "tile size"),
    ],
)
def test_predict_invalid_input_raises_user_error(detector, image, options, pattern):
    with pytest.raises(UserError, match=pattern):
        detector.predict(image, **options)


def test_predict_truncated_pillow_image_raises_user_error(detector, scenes):
    with pytest.raises(UserError, match="truncated"):
        detector.predict(Image.open(io.BytesIO((scenes / "0.png").read_bytes()[:1000])))


def test_load_device_is_used_or_rejected(detector):
    assert FewShotDetector.load(detector.path, device="cpu").model.device == torch.device("cpu")
    for arguments in ((detector.path, "auto", "cuda:99"), (None,)):
        with pytest.raises(UserError):
            FewShotDetector.load(*arguments)


def test_result_is_a_tuple_with_names_counts_and_drawing(detector, scenes, tmp_path):
    result = detector.predict(read_pixels(scenes / "0.png"), 0)
    boxes, scores, labels = result
    assert (boxes is result.boxes, scores is result[1], labels is result._asdict()["labels"]) == (True,) * 3
    assert result.names == [detector.classes[label] for label in labels]
    assert result.counts == {name: result.names.count(name) for name in detector.classes}
    assert f"128 x 96 image: {result.counts['red']} red" in repr(result)
    detector.annotate(scenes / "0.png", tmp_path, 0)
    drawing, notebook_image = next(tmp_path.glob("*.jpg")), io.BytesIO(result._repr_jpeg_())
    np.testing.assert_array_equal(read_pixels(notebook_image), read_pixels(drawing))
    assert result.plot() != result.plot(line_width=3)
    for duplicate in (
        pickle.loads(pickle.dumps(result)),
        copy.deepcopy(result),
        copy.replace(result, boxes=boxes),
    ):
        assert duplicate.plot() == result.plot()


@pytest.mark.parametrize("score_thr", [0, 1])
def test_result_to_supervision_has_boxes_and_names(detector, scenes, score_thr):
    pytest.importorskip("supervision")
    result = detector.predict(scenes / "0.png", score_thr)
    converted = result.to_supervision()
    np.testing.assert_equal((converted.xyxy, converted.confidence, converted.class_id), tuple(result))
    assert converted["class_name"].tolist() == result.names


def test_result_to_supervision_without_package_names_it(detector, monkeypatch):
    monkeypatch.setattr(result_module, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install supervision"):
        detector.predict(PIXELS).to_supervision()


def test_add_classes_in_memory_equals_files(detector, tmp_path, monkeypatch):
    records = write_scenes(tmp_path / "new", [["blue"], ["blue", "blue"], ["blue"], ["blue"], []]).records
    paths, boxes = [record.path for record in records], [boxes_to_xyxy(record.boxes) for record in records]
    expected = detector.add_classes(tmp_path / "new", tmp_path / "files", overrides=QUICK)
    samples = [
        (paths[0], boxes[0][0], "blue"),
        (paths[1].read_bytes(), boxes[1].tolist(), ["blue", "blue"]),
        (torch.from_numpy(read_pixels(paths[2])).permute(2, 0, 1), torch.from_numpy(boxes[2]), "blue"),
        (Image.open(paths[3]), boxes[3], np.array(["blue"])),
        (read_pixels(paths[4]), [], []),
    ]
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    actual = detector.add_classes(iter(samples), tmp_path / "memory", overrides=QUICK)
    assert actual.classes == ["red", "green", "blue"]
    assert len(read_coco_json(tmp_path / "memory" / "shots.json").records) == 5
    np.testing.assert_equal(actual.predict(paths, 0), expected.predict(paths, 0))
    assert actual.evaluate(samples)["AP50"] == actual.evaluate(tmp_path / "new")["AP50"]
    assert not list((tmp_path / "temporary").glob("mmfsod-*"))


def test_fit_16_bit_arrays_stores_one_value_range(tiny_base, tmp_path):
    samples = [(np.full((96, 128), level, np.uint16), BOX, "a") for level in (200, 4000)]
    detector = FewShotDetector.fit(samples, tmp_path, base=tiny_base.path, overrides=QUICK)
    assert detector.info.value_ranges == {"integer": [0, 4095]}


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (5, "not int"),
        ((PIXELS, BOX, "blue"), r"data\[0\] is not such a triple"),
        ([(PIXELS, [], [])], "no box"),
        ([(PIXELS, BOX, "blue"), (None, BOX, "blue")], r"data\[1\]: An image is"),
        ([(PIXELS, BOX, ["blue", "red"])], r"\(1, 4\) and 2"),
        ([(PIXELS, [[1, 2, 3], [4]], "blue")], "Expected"),
        ([(PIXELS, BOX, [0])], "class name"),
        ([(PIXELS, [[60, 60, 20, 20]], "blue")], "not x1, y1, x2, y2"),
        ([(PIXELS, [[0.1, 0.1, 0.5, 0.5]], "blue")], "in the pixels"),
        ([(PIXELS, [[10, 10, np.inf, 50]], "blue")], "in the pixels"),
        ([(PIXELS, [[200, 10, 250, 50]], "blue")], "128 x 96"),
    ],
)
def test_add_classes_invalid_data_raises_before_writing(detector, data, pattern, tmp_path):
    with pytest.raises(UserError, match=pattern):
        detector.add_classes(data, tmp_path / "out")
    assert not any(tmp_path.iterdir())
