import errno
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from own_data import write_scenes
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmfsod.cli import main
from mmfsod.data.formats.coco import read_coco_json
from mmfsod.data.records import Box, Detections, LabelSet, Record
from mmfsod.errors import UserError
from mmfsod.evaluation import evaluate, read_predictions
from mmfsod.evaluation.coco import choose_max_detections
from mmfsod.evaluation.diagnosis import compute_proposal_recall, count_confusions
from mmfsod.evaluation.thresholds import compute_threshold_metrics
from mmfsod.storage import results


def make_box(index):
    return 10 * index, 0, 10 * index + 10, 10


def make_record(*boxes):
    return Record("a.jpg", None, 100, 10, boxes)


def make_detections(*rows):
    indices, scores, labels = np.array(rows).reshape(-1, 3).T
    return Detections(
        np.array([make_box(index) for index in indices]).reshape(-1, 4), scores, labels.astype(int)
    )


def test_eval_written_files_reproduce_metrics(detector, tmp_path, capsys):
    write_scenes(tmp_path / "data" / "train", [["red"]], ["red", "green"], seed=1)
    scored = write_scenes(tmp_path / "data" / "valid", [["red", "green"], ["green"]], seed=2)
    command = ["eval", str(detector.path), f"{tmp_path}/data", "--out", f"{tmp_path}/out"]
    assert main(command) == main(command) == 0
    printed = capsys.readouterr()
    assert "Subset 'val'" in printed.out
    assert "trained on" not in printed.out + printed.err
    labels = read_coco_json(tmp_path / "out" / "test_labels.json")
    assert [r.boxes for r in labels.records] == [r.boxes for r in scored.records]
    detections = read_predictions(tmp_path / "out" / "predictions.json", labels.records, detector.classes)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["AP50"] == evaluate(labels, detections, detector.classes, "coco")["AP50"]
    assert metrics["per_class"]["green"]["proposal_recall"] == 100


def test_eval_copied_training_image_is_reported(detector, scenes, tmp_path, capsys):
    write_scenes(tmp_path, [["red"], ["green"]], seed=3)
    shutil.copy(scenes / "2.png", tmp_path / "0.png")
    assert main(["eval", str(detector.path), str(tmp_path), "--out", f"{tmp_path}/out"]) == 0
    assert "trained on 1 of these 2 images" in capsys.readouterr().err


def test_eval_unknown_class_message_lists_model_classes(detector, tmp_path, capsys):
    write_scenes(tmp_path / "some", [["red", "blue"]])
    write_scenes(tmp_path / "all", [["blue"]])
    for name, status in {"some": 0, "all": 1}.items():
        assert main(["eval", str(detector.path), f"{tmp_path}/{name}", "--out", f"{tmp_path}/out"]) == status
        message = capsys.readouterr().err
        assert "blue" in message
        assert "classes are: red, green" in message


@pytest.mark.parametrize("name", ["metrics.json", "predictions.json", "test_labels.json"])
def test_evaluate_existing_user_file_is_not_overwritten(detector, scenes, tmp_path, name):
    (tmp_path / name).write_text('{"user": 1}')
    with pytest.raises(UserError, match="not from mmfsod"):
        detector.evaluate(scenes, tmp_path)
    assert (tmp_path / name).read_text() == '{"user": 1}'


def test_evaluate_write_error_keeps_previous_outputs(detector, scenes, tmp_path, monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    detector.evaluate(scenes, tmp_path / "out")
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    write_scenes(tmp_path / "other", [["red"]], seed=4)
    monkeypatch.setattr("mmfsod.evaluation.predictions.boxes_to_xywh", fail_to_write)
    with pytest.raises(UserError, match=r"Failed to write .*out.predictions\.json: No space"):
        detector.evaluate(tmp_path / "other", tmp_path / "out")
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_evaluate_predictions_give_same_ap_in_pycocotools(detector, tmp_path):
    # Both subsets have the same file names, other ids, and classes in another order than the model's.
    for seed, subset in enumerate(["train", "val"], 5):
        write_scenes(tmp_path / "data" / subset, [["green", "red"], ["red"]], seed=seed)
        path = tmp_path / "data" / subset / "labels.json"
        content = json.loads(path.read_text())
        for entry in content["images"] + content["categories"] + content["annotations"]:
            entry.update(
                {key: entry[key] + 10 * seed for key in ("id", "image_id", "category_id") if key in entry}
            )
        path.write_text(json.dumps(content))
    metrics = detector.evaluate(tmp_path / "data", tmp_path / "out")
    assert metrics["AP"] > 0
    for labels_path in (path, tmp_path / "out" / results.TEST_LABELS_FILE):
        ground_truth = COCO(labels_path)
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(f"{tmp_path}/out/predictions.json"), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        assert 100 * evaluator.stats[0] == pytest.approx(metrics["AP"])


def test_eval_images_without_label_file_are_counted(detector, tmp_path, capsys):
    write_scenes(tmp_path, [["red"], [], [], []], seed=6)
    (tmp_path / "labels.json").unlink()
    for name, text in {"classes.txt": "red\n", "0.txt": "0 0.5 0.5 0.2 0.2\n", "1.txt": ""}.items():
        (tmp_path / name).write_text(text)
    assert main(["eval", str(detector.path), str(tmp_path), "--out", f"{tmp_path}/out"]) == 0
    assert "2 of the images have no labels, and are scored as empty" in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["assumed_empty"] == 2


def test_proposal_recall_difficult_boxes_are_excluded():
    image = make_record(
        Box("a", *make_box(0)), Box("a", *make_box(1)), Box("b", *make_box(2)), Box("b", *make_box(3), True)
    )
    proposals = np.array([(0, 0, 10, 6), (10, 0, 20, 4), make_box(2)])
    assert compute_proposal_recall([image, make_record()], [proposals, np.empty((0, 4))]) == {
        "a": 50,
        "b": 100,
    }


def test_count_confusions_known_case_gives_expected_rows():
    image = make_record(
        *(Box("a", *make_box(index)) for index in range(3)),
        Box("b", *make_box(3), True),
        Box("c", *make_box(4)),
    )
    detections = make_detections((0, 0.9, 0), (0, 0.8, 0), (1, 0.7, 1), (3, 0.6, 1), (2, 0.1, 0))
    rows = count_confusions([image], [detections], ["a", "b"], 0.5)
    assert {tuple(row.values()) for row in rows} == {
        ("a", "a", 1),
        (None, "a", 1),
        ("a", "b", 1),
        ("a", None, 1),
    }


@given(*[st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1)), max_size=8)] * 2)
def test_count_confusions_any_input_counts_each_box_once(gt_boxes, predicted):
    image = make_record(*(Box("ab"[label], *make_box(index)) for index, label in gt_boxes))
    rows = count_confusions(
        [image], [make_detections(*((index, 1, label) for index, label in predicted))], "ab", 0.5
    )
    for side, boxes in {"labelled": gt_boxes, "predicted": predicted}.items():
        counted = sorted(row[side] for row in rows if row[side] for _ in range(row["count"]))
        assert counted == sorted("ab"[label] for _, label in boxes)


def test_eval_classes_and_tile_options_are_applied_and_reported(detector, scenes, tmp_path, command):
    printed = command(
        "eval", detector.path, scenes, "--out", tmp_path, "--classes", "green", "--tile", 64
    ).out
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (list(metrics["per_class"]), metrics["not_in_model"]) == (["green"], [])
    assert (metrics["tiling"], metrics["max_detections"]) == ({"64": 4}, 100)
    assert "in tiles of 64 pixels" in printed and "(COCO's limit)" in printed and "Best F1" in printed


def test_evaluate_crowd_with_raised_limit_reaches_full_ap():
    labels = LabelSet(("a",), [make_record(*(Box("a", *make_box(index)) for index in range(200)))])
    detections = [make_detections(*((index, 0.9, 0) for index in range(200)))]
    assert evaluate(labels, detections, "a", "coco")["AP"] == pytest.approx(50, abs=1)
    limit = choose_max_detections(labels.records)
    assert evaluate(labels, detections, "a", "coco", max_detections=limit)["AP"] == pytest.approx(100)


def test_threshold_metrics_known_case_gives_expected_rows():
    image = make_record(*(Box("a", *make_box(index)) for index in range(4)), Box("unknown", *make_box(5)))
    detections = make_detections((0, 0.85, 0), (1, 0.65, 0), (7, 0.45, 0), (0, 0.25, 0))
    metrics = compute_threshold_metrics([image], [detections], ["a"], 0.35)
    rows = {row.pop("score_thr"): tuple(row.values()) for row in metrics["by_threshold"]}
    assert (rows[0.1], rows[0.7], rows[0.9]) == ((50, 50, 50), (100, 25, 40), (None, 0, 0))
    assert rows[0.35] == pytest.approx((200 / 3, 50, 400 / 7))
    assert metrics["best_threshold"] == pytest.approx(
        dict(score_thr=0.46, precision=100, recall=50, F1=200 / 3)
    )
