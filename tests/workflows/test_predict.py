import csv
import json
import re
import shutil
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from mmfsod.cli import main
from mmfsod.data.formats import load_dataset
from mmfsod.data.formats.coco import read_coco_json
from mmfsod.data.media import Frame, find_files
from mmfsod.data.records import Detections, Record
from mmfsod.data.video import read_video
from mmfsod.errors import UserError
from mmfsod.inference import streaming, visualization
from mmfsod.inference.prefetch import THREAD_COUNT, prefetch_map
from mmfsod.inference.visualization import draw_detections, get_class_color, save_drawings
from mmfsod.staging import lock_directory


@pytest.fixture
def image_directory(scenes, tmp_path):
    directory = tmp_path / "my images [1]"
    (directory / "sub").mkdir(parents=True)
    for index, name in enumerate(["a.png", "a.JPG", "sub/a.png"]):
        Image.open(scenes / f"{index}.png").save(directory / name)
    return directory


def read_predictions(out):
    return json.loads((out / "predictions.json").read_text())


def read_file_names(out):
    return sorted({entry["file_name"] for entry in read_predictions(out)})


def test_predict_path_pil_image_and_array_give_equal_detections(detector, scenes):
    path = scenes / "0.png"
    expected = detector.predict(path, 0)
    assert len(expected.scores) > 2
    for image in (str(path), Image.open(path), np.asarray(Image.open(path).convert("RGBA"))):
        np.testing.assert_equal(detector.predict(image, 0), expected)


def test_predict_without_score_thr_uses_model_threshold(detector, scenes, monkeypatch):
    scores = detector.predict(scenes / "0.png", 0).scores
    monkeypatch.setattr(detector.info, "score_thr", float(scores[1]))
    assert detector.predict(scenes / "0.png").scores.tolist() == scores[:2].tolist()
    with pytest.raises(UserError, match="from 0 to 1"):
        detector.predict(scenes / "0.png", 50)


def test_annotate_directory_writes_boxes_and_drawing_per_image(detector, image_directory):
    for _ in range(2):  # The second run must skip the drawings of the first.
        summary = detector.annotate(image_directory, image_directory, 0)
    assert summary.images == len(list(image_directory.glob("*.detections.jpg"))) == 3
    assert read_file_names(image_directory) == ["a.JPG", "a.png", "sub/a.png"]
    for name in read_file_names(image_directory):
        scores = [entry["score"] for entry in read_predictions(image_directory) if entry["file_name"] == name]
        assert scores == detector.predict(image_directory / name, 0).scores.tolist()


def test_annotate_unsupported_format_is_reported_unless_converted(detector, image_directory, tmp_path):
    for name in ("a.JXL", "b.JXL"):
        (image_directory / name).write_bytes(b"\xff\x0a" + bytes(20))
    summary = detector.annotate(image_directory, tmp_path / "out", 0)
    (message,) = summary.unreadable
    assert summary.images == 3 and "b.JXL" in message and "Convert" in message


def test_annotate_glob_or_file_gives_relative_names(detector, image_directory, tmp_path):
    detector.annotate(f"{tmp_path}/my*/**/*.png", tmp_path / "glob", 0)
    assert read_file_names(tmp_path / "glob") == ["a.png", "sub/a.png"]
    detector.annotate(image_directory / "sub" / "a.png", tmp_path / "file", 0)
    assert read_file_names(tmp_path / "file") == ["a.png"]
    with pytest.raises(UserError, match="no image or video"):
        detector.annotate(image_directory / "*.gif", tmp_path / "none")


def test_annotate_existing_user_files_are_not_overwritten(detector, scenes, image_directory, tmp_path):
    user_file = image_directory / "sub" / "a.detections.jpg"
    shutil.copy(image_directory / "a.JPG", user_file)
    assert detector.annotate(image_directory / "sub", image_directory / "sub", 0).images == 2
    records = [Record("a.png", image_directory / "a.png", 128, 96)]
    save_drawings(
        user_file.parent, records, [detector.predict(image_directory / "a.png")], detector.classes, 0
    )
    assert user_file.read_bytes() == (image_directory / "a.JPG").read_bytes()

    (image_directory / "predictions.json").write_text('[{"image_id": 1}]')
    detector.evaluate(scenes, tmp_path / "scored")
    for out in (image_directory, tmp_path / "scored"):
        with pytest.raises(UserError, match=r"[Cc]hoose another"):
            detector.annotate(image_directory, out)


def test_predict_unreadable_files_are_reported_and_skipped(detector, image_directory, tmp_path, capsys):
    (image_directory / "0 cut.png").write_bytes((image_directory / "a.png").read_bytes()[:500])
    (image_directory / "b.mp4").write_text("no video")
    assert (
        main(
            [
                "predict",
                str(detector.path),
                str(image_directory),
                "--score-thr",
                "0",
                "--out",
                f"{tmp_path}/out",
            ]
        )
        == 1
    )
    message = capsys.readouterr().err
    assert "0 cut.png cannot be read" in message
    assert "b.mp4 cannot be read" in message
    assert read_file_names(tmp_path / "out") == ["a.JPG", "a.png", "sub/a.png"]


@pytest.mark.parametrize("label_format", ["coco", "yolo", "voc"])
def test_annotate_label_export_round_trips_and_is_not_overwritten(
    detector, image_directory, tmp_path, label_format
):
    threshold = float(detector.predict(image_directory / "a.png", 0).scores[2])
    expected = detector.predict(image_directory / "a.png", threshold)
    detector.annotate(image_directory / "a.png", tmp_path / "out", threshold, label_format)
    (record,) = load_dataset(tmp_path / "out" / label_format).records
    assert [box.label for box in record.boxes] == [detector.classes[label] for label in expected.labels]
    np.testing.assert_allclose([box.xyxy for box in record.boxes], expected.boxes, atol=0.01)
    with pytest.raises(UserError, match="never overwritten"):
        detector.annotate(image_directory / "a.png", tmp_path / "out", threshold, label_format)


def test_annotate_video_draws_every_frame(detector, tmp_path):
    video = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (64, 48))
    for frame in range(6):
        video.write(np.full((48, 64, 3), (200, 40 * frame, 0), np.uint8))
    video.release()
    detector.annotate(tmp_path / "clip.avi", tmp_path / "out", 0, "coco")
    frames = read_coco_json(tmp_path / "out" / "coco" / "annotations.json").records
    assert [frame.name for frame in frames] == [f"clip.avi/frame_00000{frame}" for frame in range(6)]
    detector.annotate(tmp_path / "clip.avi", tmp_path / "out", 1)
    (path,) = (tmp_path / "out").glob("*.mp4")
    capture = cv2.VideoCapture(str(path))
    assert (capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)) == (6, 12)
    for frame in range(6):
        np.testing.assert_allclose(capture.read()[1].mean((0, 1)), (200, 40 * frame, 0), atol=10)


def test_prefetch_map_infinite_input_keeps_order_and_bounds_queue():
    source = count()
    assert list(islice(prefetch_map(str, source), 50)) == list(map(str, range(50)))
    assert next(source) <= 50 + THREAD_COUNT


def test_draw_detections_below_threshold_are_omitted():
    image = np.zeros((100, 100, 3), np.uint8)
    detections = Detections(
        np.array([[10, 30, 40, 60], [60, 30, 90, 60]]), np.array([0.5, 0.4]), np.array([1, 0])
    )
    drawing = draw_detections(image, detections, ["a", "two\nlines"], 0.5)
    assert drawing.getpixel((10, 50)) == get_class_color(1)
    assert drawing.getpixel((60, 50)) == (0, 0, 0)
    assert not image.any()


def test_annotate_multi_page_tiff_predicts_every_page(detector, scenes, tmp_path):
    pages = [np.asarray(Image.open(scenes / f"{index}.png")) for index in range(3)]
    tifffile.imwrite(tmp_path / "stack.tif", np.stack(pages), photometric="rgb")
    out = tmp_path / "out"
    detector.annotate(tmp_path / "stack.tif", out, 0, "yolo")
    for index, page in enumerate(pages):
        name = f"stack.tif/page_00000{index}"
        scores = [entry["score"] for entry in read_predictions(out) if entry["file_name"] == name]
        assert scores == pytest.approx(detector.predict(page, 0).scores.tolist(), abs=1e-4)
    assert len(list(out.glob("*.detections.jpg"))) == 3
    assert not list(out.rglob("*.tif"))


def test_annotate_animated_gif_is_drawn_as_video(detector, scenes, tmp_path):
    first, *rest = (Image.open(scenes / f"{index}.png") for index in range(3))
    first.save(tmp_path / "a.gif", append_images=rest, duration=[50, 400, 50])
    assert detector.annotate(tmp_path / "a.gif", tmp_path / "out", 0).images == 3
    frames = read_video(tmp_path / "out" / "a.detections.mp4")
    assert [timing.timestamp for _, _, timing in frames] == pytest.approx([0, 0.05, 0.45])


@pytest.mark.parametrize("size", [(70_000, 1), (1, 70_000), (1, 1)])
def test_annotate_extreme_image_size_writes_drawing(detector, tmp_path, size):
    Image.new("RGB", size, "gray").save(tmp_path / "a.png")
    summary = detector.annotate(tmp_path / "a.png", tmp_path / "out", 0)
    assert (summary.images, summary.unreadable) == (1, [])
    assert (tmp_path / "out" / "a.detections.jpg").is_file()


def test_predict_truncated_video_keeps_frames_and_exits_with_1(detector, scenes, tmp_path, capsys):
    path = tmp_path / "clip.avi"
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, (128, 96))
    for _ in range(8):
        video.write(cv2.imread(scenes / "0.png"))
    video.release()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert main(["predict", str(detector.path), str(path), "--score-thr", "0", "--out", str(tmp_path)]) == 1
    assert "clip.avi has lost or damaged frames" in capsys.readouterr().err
    assert read_file_names(tmp_path)[:2] == ["clip.avi/frame_000000", "clip.avi/frame_000001"]


def test_annotate_interrupted_run_writes_nothing_and_can_be_repeated(
    detector, image_directory, tmp_path, monkeypatch
):
    out, call_count, write_drawing = tmp_path / "out", count(), visualization.write_drawing

    def interrupt_last_write(path, image):
        if next(call_count) == 2:
            raise KeyboardInterrupt
        write_drawing(path, image)

    monkeypatch.setattr(visualization, "write_drawing", interrupt_last_write)
    with pytest.raises(KeyboardInterrupt):
        detector.annotate(image_directory, out, 0, "yolo")
    assert not out.exists()
    detector.annotate(image_directory, out, 0, "yolo")
    assert len(list((out / "yolo" / "labels").iterdir())) == 3


def test_annotate_locked_directory_raises(detector, image_directory, tmp_path):
    with lock_directory(tmp_path / "out"), ThreadPoolExecutor(1) as pool:
        error = pool.submit(detector.annotate, image_directory, tmp_path / "out").exception()
    assert "Another run is writing" in str(error)


def test_find_files_glob_skips_drawings_and_label_export(detector, tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.jpg")
    detector.annotate(tmp_path, tmp_path, 0, "yolo")
    assert list(find_files(tmp_path / "**" / "*.jpg")) == ["a.jpg"]
    assert list(find_files(tmp_path / "yolo" / "**" / "*.jpg")) == ["a.jpg"]


def test_detect_frames_large_images_are_decoded_one_at_a_time(detector, tmp_path):
    references, live_counts = [], []

    def read_pixels():
        pixels = np.zeros((32, 32, 3), np.uint8)
        references.append(weakref.ref(pixels))
        live_counts.append(sum(reference() is not None for reference in references))
        return pixels

    frames = [Frame(str(index), tmp_path, read_pixels, 150_000_000) for index in range(4)]
    results = streaming.detect_frames(detector.model, detector.info, frames, 0, lambda p: int(p.frame.name))
    assert list(results) == [0, 1, 2, 3]
    assert live_counts == [1, 1, 1, 1]


def test_predict_counts_match_predictions_and_names_stay_text(detector, image_directory, tmp_path, command):
    (image_directory / "a.png").rename(image_directory / "=猫.png")
    arguments = ["predict", detector.path, image_directory, "--out", tmp_path / "out", "--no-draw"]
    for score_thr in (1, 0):
        printed = command(*arguments, "--score-thr", score_thr, "--tile", 64, "--device", "cpu").out
        counts = Counter(
            (entry["file_name"], entry["category"]) for entry in read_predictions(tmp_path / "out")
        )
        with (tmp_path / "out" / "counts.csv").open(encoding="utf-8-sig", newline="") as file:
            header, *rows = csv.reader(file)
        assert header == ["file_name", "red", "green"]
        assert sorted(row[0] for row in rows) == ["'=猫.png", "a.JPG", "sub/a.png"]
        for name, *values in rows:
            assert values == [str(counts[name.lstrip("'"), category]) for category in header[1:]]
        assert re.search(rf"red +{sum(int(row[1]) for row in rows)}\n", printed)
    assert counts.total() > 0
    assert "3 of 3 images, in tiles of 64 pixels" in printed
    assert not list((tmp_path / "out").glob("*.jpg"))


def test_annotate_existing_user_counts_are_not_overwritten(detector, image_directory):
    (image_directory / "counts.csv").write_text('"file_name","red"\n')
    with pytest.raises(UserError, match=r"counts\.csv is not from mmfsod"):
        detector.annotate(image_directory, image_directory)


def test_predict_classes_option_keeps_only_those_classes(detector, scenes, tmp_path, command):
    arguments = ["predict", detector.path, scenes / "0.png", "--out", tmp_path, "--score-thr", 0]
    command(*arguments, "--classes", "green", "--labels", "yolo")
    _, scores, labels = detector.predict(scenes / "0.png", 0)
    expected = [("green", score) for score in scores[labels == 1].tolist()]
    assert [(entry["category"], entry["score"]) for entry in read_predictions(tmp_path)] == expected != []
    assert (tmp_path / "yolo" / "classes.txt").read_text() == "green\n"
    assert "known classes are: red, green" in command.get_error_message(*arguments, "--classes", "blue")


@pytest.mark.parametrize("option", [("--tile", "8"), ("--tile", "big"), ("--device", "cuda:99")])
def test_predict_invalid_option_is_named_and_writes_nothing(detector, scenes, tmp_path, command, option):
    assert option[1] in command.get_error_message(
        "predict", detector.path, scenes, "--out", tmp_path, *option
    )
    assert not any(tmp_path.iterdir())
