import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from own_data import QUICK, write_scenes
from PIL import Image

from mmfsod import FewShotDetector
from mmfsod.cli import main
from mmfsod.config.loader import load_config
from mmfsod.data.formats import load_dataset
from mmfsod.data.formats.coco import read_coco_json, write_coco_json
from mmfsod.data.images import read_image
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.errors import UserError
from mmfsod.models.backbones.weights import read_weights
from mmfsod.storage.model_file import read_model_info, save_model
from mmfsod.workflows.fit.summary import summarize_fit
from mmfsod.workflows.fit.tiling import plan_tile_size

QUICK_OPTIONS = ["--cfg-options", *(f"{key}={value}" for key, value in QUICK.items())]


def test_build_parser_does_not_import_torch():
    code = "import sys, mmfsod.cli; mmfsod.cli.build_parser(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_fit_recipe_without_base_model_runs_base_stage(tiny_base, detector):
    assert tiny_base.info.provenance["stage"] == "base"
    assert detector.info.provenance["stage"] == "finetune"


def test_fit_same_class_name_is_not_inherited(detector):
    assert detector.model.roi_head.scorer.class_counts.tolist() == [2, 2]


def test_fit_empty_images_are_included(detector):
    assert [len(r.boxes) for r in read_coco_json(detector.path.with_name("shots.json")).records] == [
        2,
        1,
        1,
        0,
    ]


def test_fit_single_box_trains_with_warning(tiny_base, tmp_path, capsys):
    write_scenes(tmp_path / "data", [["red", "red"], ["red"]], classes=["blue", "red"])
    command = ["fit", f"{tmp_path}/data", "--out", f"{tmp_path}/run", "--base", str(tiny_base.path)]
    assert main([*command, "--shots", "1", *QUICK_OPTIONS]) == 0
    printed = capsys.readouterr()
    assert "left out: blue" in printed.err
    assert "Images: 1 (0 with no object). Boxes: 1" in printed.out
    assert "only one box of red" in printed.out
    assert "HELD_OUT_LABELS && mmfsod report" in printed.out
    shots = json.loads((tmp_path / "run" / "config.json").read_text())["shots"]
    assert (shots["k"], shots["seed"]) == (1, 0)
    assert FewShotDetector.load(tmp_path / "run").summary in printed.out
    assert FewShotDetector.load(tmp_path / "run").classes == ["red"]

    model = (tmp_path / "run" / "model.safetensors").read_bytes()
    assert main([*command, "--shots", "1", *QUICK_OPTIONS]) == 1
    assert main([*command, "--shots", "2", "--resume", *QUICK_OPTIONS]) == 1
    assert main([*command, "--shots", "1", "--resume", *QUICK_OPTIONS]) == 0
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == model


def test_summary_small_boxes_and_similar_classes_warn(detector, scenes):
    labels = load_dataset(scenes).training_part()
    assert not any("Warning" in line for line in summarize_fit(detector.model, detector.info, labels))
    small_records = [
        r._replace(boxes=tuple(b._replace(x2=b.x1 + 4) if b.label == "red" else b for b in r.boxes))
        for r in labels.records
    ]
    copy = FewShotDetector.load(detector.path)
    copy.model.roi_head.scorer.class_means[1] = copy.model.roi_head.scorer.class_means[0]
    summary = "\n".join(summarize_fit(copy.model, copy.info, LabelSet(labels.classes, small_records)))
    assert "most boxes of red are under" in summary
    assert "red and green look alike" in summary


def test_fit_labels_without_boxes_are_rejected(tmp_path):
    write_scenes(tmp_path, [[]], classes=["red"])
    with pytest.raises(UserError, match="no box"):
        FewShotDetector.fit(tmp_path, tmp_path / "run")


def test_add_classes_changes_only_new_rows(detector, scenes, tmp_path):
    write_scenes(tmp_path / "data", [["blue"], ["blue", "blue"]], seed=1)
    extended = detector.add_classes(tmp_path / "data", tmp_path / "run", overrides={"schedule.steps": 6})
    assert extended.classes == ["red", "green", "blue"]
    assert (extended.info.test_size, extended.info.score_thr) == (
        detector.info.test_size,
        detector.info.score_thr,
    )
    after = extended.model.state_dict()
    for name, before in detector.model.state_dict().items():
        if "contrast." not in name:  # These heads serve training alone.
            rows = [0, 1, 3][: len(before)] if before.shape != after[name].shape else ...
            torch.testing.assert_close(after[name][rows], before, msg=name)
    assert after["roi_head.bbox_head.fc_cls.bias"][2] != 0
    assert extended.model.roi_head.scorer.class_counts[2] == 3
    assert extended.evaluate(scenes)["trained_on"] == 4


def test_add_classes_twice_never_raises_old_scores_in_torch_or_onnx(tiny_base, tmp_path):
    detectors = []
    for name in ("red", "green", "blue"):
        write_scenes(tmp_path / f"{name}-data", [[name], [name, name]], seed=1)
        source = dict(add_to=detectors[-1].path) if detectors else dict(base=tiny_base.path)
        overrides = QUICK | {"custom_hooks": []}
        FewShotDetector.fit(tmp_path / f"{name}-data", tmp_path / name, overrides=overrides, **source)
        detectors.append(FewShotDetector.load(tmp_path / name, precision="float32"))
        detectors[-1].model.move_to_device(torch.device("cpu"), "float32")
    assert detectors[-1].info.model["previous_class_counts"] == [1, 2]
    (record,) = write_scenes(tmp_path / "mixed", [["red", "green", "blue"]], seed=2).records
    predictions = [detector.predict(record.path, 0) for detector in detectors]

    def assert_no_score_rose(before, after, old_count):
        assert (after[2] < old_count).any()
        for box, score, label in zip(*after, strict=True):
            is_same = (np.abs(before.boxes - box).max(1) < 0.02) & (before.labels == label)
            assert label >= old_count or score <= before.scores[is_same].max(initial=-1) + 1e-4

    assert_no_score_rose(predictions[0], predictions[1], 1)
    assert_no_score_rose(predictions[1], predictions[2], 2)
    session = pytest.importorskip("onnxruntime").InferenceSession(detectors[-1].export())
    assert_no_score_rose(predictions[1], session.run(None, {"image": read_image(record.path)}), 2)


def test_summary_of_copied_model_file_is_unchanged(detector, tmp_path):
    assert "Images: 4 (1 with no object). Boxes: 4" in detector.summary
    assert FewShotDetector.load(shutil.copy(detector.path, tmp_path)).summary == detector.summary


def test_summary_without_stored_statistics_uses_shots_json(detector, tmp_path):
    info = read_model_info(detector.path)
    del info.provenance["label_statistics"]
    save_model(tmp_path / "model.safetensors", read_weights(detector.path), info)
    assert FewShotDetector.load(tmp_path).summary.endswith("pixels.\n  red\n  green")
    shutil.copy(detector.path.with_name("shots.json"), tmp_path)
    assert FewShotDetector.load(tmp_path).summary == detector.summary


def test_fit_hint_names_data_that_has_a_validation_subset(tiny_base, tmp_path, command):
    for seed, subset in enumerate(["train", "valid"]):
        write_scenes(tmp_path / "data" / subset, [["red"]], seed=seed)
    arguments = ["fit", tmp_path / "data", "--out", tmp_path / "run", "--base", tiny_base.path]
    assert "--shots" in command.get_error_message(*arguments, *QUICK_OPTIONS, "shots.k=1")
    assert f"mmfsod eval {tmp_path}/run {tmp_path}/data &&" in command(*arguments, *QUICK_OPTIONS).out


def test_add_classes_without_new_class_is_rejected(detector, scenes, tmp_path):
    with pytest.raises(UserError, match=r"no class to add.*red, green"):
        detector.add_classes(scenes, tmp_path)


def test_fit_default_recipe_on_bccd_reaches_minimum_ap(real_data, tmp_path):
    labels = load_dataset(real_data / "bccd").training_part()
    for name, records in {"train": labels.records[:4], "val": labels.records[4:8]}.items():
        write_coco_json(tmp_path / "cells" / f"{name}.json", LabelSet(labels.classes, records))
    overrides = {"test_size.long_side": 336, "schedule.steps": 40, "batch.total": 2}
    metrics = FewShotDetector.fit(tmp_path / "cells", tmp_path / "run", overrides=overrides).evaluate(
        tmp_path / "cells"
    )
    print(metrics)
    assert (metrics["part"], metrics["trained_on"]) == ("val", 0)
    assert metrics["per_class"]["RBC"]["AP50"] > 40
    assert json.loads((tmp_path / "run" / "config.json").read_text())["train_pipeline"][0]["long_side"] == 336


def test_fit_classes_and_too_many_shots_uses_all_their_boxes(tiny_base, scenes, tmp_path, command):
    arguments = ["fit", scenes, "--out", tmp_path, "--base", tiny_base.path, "--classes", "green"]
    assert "'green' has 2" in command(*arguments, "--shots", 5, *QUICK_OPTIONS).err
    assert read_model_info(tmp_path / "model.safetensors").provenance["label_statistics"]["box_counts"] == {
        "green": 2
    }


def test_shots_classes_option_samples_only_those_classes(scenes, tmp_path, command):
    command("shots", scenes, "--shots", 2, "--classes", "red", "--out", tmp_path / "shots.json")
    shots = read_coco_json(tmp_path / "shots.json")
    assert [box.label for record in shots.records for box in record.boxes] == ["red", "red"]


def test_inspect_lists_counts_by_subset_and_box_sides(tmp_path, command):
    for seed, (subset, contents) in enumerate({"train": ["red", "red"], "val": ["red"]}.items()):
        write_scenes(tmp_path / subset, [contents], seed=seed)
    assert "red 3 2 1 38, 38, 38" in " ".join(command("inspect", tmp_path).out.split())


def make_square_labels(image_side, box_side):
    boxes = (Box("a", 0, 0, box_side, box_side), Box("b", 0, 0, image_side / 2, image_side / 2))
    return LabelSet(("a", "b"), [Record("a.jpg", None, image_side, image_side, boxes)])


@pytest.mark.parametrize(
    ("image_side", "box_side", "expected"),
    [(1000, 40, None), (6000, 240, None), (500, 12, None), (4000, 42, 896), (8000, 84, 1792), (4000, 6, 358)],
)
def test_plan_tile_size_tiles_only_where_objects_are_too_small(image_side, box_side, expected):
    cfg = load_config("proto_dinov2-s_custom", {"test_size.long_side": 896})
    labels = make_square_labels(image_side, box_side)
    assert [plan_tile_size(cfg, labels, tile, None) for tile in ("auto", "off", 500)] == [expected, None, 500]


def test_fit_small_objects_trains_on_tiles_and_keeps_the_scale(tiny_base, tmp_path, command):
    for name, color in {"data": "red", "more": "green"}.items():
        (record,) = write_scenes(tmp_path / name, [[color]]).records
        Image.open(record.path).crop((0, 0, 1500, 100)).save(record.path)
        records = [record._replace(width=1500, height=100)]
        (tmp_path / name / "labels.json").unlink()
        write_coco_json(tmp_path / name / "labels.json", LabelSet((color,), records))
    arguments = [
        "fit",
        tmp_path / "data",
        "--out",
        tmp_path / "run",
        "--base",
        tiny_base.path,
        *QUICK_OPTIONS,
    ]
    assert "trained on tiles of 101 pixels" in command(*arguments, "--device", "cpu").out
    assert [r.width for r in read_coco_json(tmp_path / "run" / "shots.json").records] == [1500]
    assert "tile_size" in command.get_error_message(*arguments, "--resume", "--tile", "off")
    extended = FewShotDetector.load(tmp_path / "run").add_classes(
        tmp_path / "more", tmp_path / "added", overrides=QUICK
    )
    assert extended.info.provenance["tile_size"] == 101
    metrics = extended.evaluate(tmp_path / "data")
    assert (metrics["tiling"], metrics["trained_on"]) == ({"101": 1}, 1)

    # A run whose config has no tile_size was trained on whole images.
    arguments[3] = tmp_path / "whole"
    assert "Tiling: none" in command(*arguments, "--tile", "off").out
    config = json.loads((tmp_path / "whole" / "config.json").read_text())
    del config["tile_size"]
    (tmp_path / "whole" / "config.json").write_text(json.dumps(config))
    assert "already finished" in command(*arguments, "--resume").err
