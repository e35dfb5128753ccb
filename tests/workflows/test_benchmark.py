import json

import pytest
import tiny
from pycocotools.coco import COCO

from mmfsod.models.backbones.vit import ViTBackbone
from mmfsod.models.necks.dilated import DilatedPyramid
from mmfsod.workflows import benchmark

GRID = ["benchmark", "tiny.py", "--out", "grid", "--seeds", 0]


def read_results(project):
    return json.loads((project / "grid" / "results.json").read_text())


def test_benchmark_extended_grid_skips_finished_runs(project, command):
    command(*GRID, "--shots", 1)
    timestamps = {
        path: path.stat().st_mtime_ns for path in (project / "grid").glob("*/**/*.*") if path.is_file()
    }
    output = command(*GRID, 1, "--shots", 1, 2)

    experiments = read_results(project)["cells"]
    assert {(experiment["shots"], experiment["seed"]) for experiment in experiments} == {
        (1, 0),
        (2, 0),
        (1, 1),
        (2, 1),
    }
    assert output.err.count("Training tiny ") == 3 and "Training tiny_base" not in output.err
    assert all(path.stat().st_mtime_ns == time for path, time in timestamps.items() if path.name[0] != ".")
    for experiment in experiments:
        metrics = json.loads(
            (project / "grid" / experiment["predictions"]).with_name("metrics.json").read_text()
        )
        assert (experiment["nAP50"], experiment["bAP50"]) == (metrics["nAP50"], metrics["bAP50"])


def test_benchmark_two_recipes_share_base_model_and_shots(project, command):
    tiny.write_config(project / "baseline.py", _base_="tiny.py", model=dict(roi_head=dict(loss_weight=0)))
    output = command("benchmark", "tiny.py", "baseline.py", "--out", "grid", "--seeds", 3, "--shots", 2)
    assert output.err.count("Training tiny_base") == 1 and "baseline minus tiny" in output.out
    first, second = (project / "grid" / name / "2shot_seed3" / "shots.json" for name in ("tiny", "baseline"))
    assert first.read_text() == second.read_text()


def test_benchmark_prefixed_override_applies_to_its_stage(project, command):
    command(*GRID, "--shots", 1, "--cfg-options", "schedule.steps=4", "base.schedule.steps=5", "train_seed=7")
    base, tuned = (
        json.loads((project / "grid" / run / "config.json").read_text())
        for run in ("tiny_base", "tiny/1shot_seed0")
    )
    assert (base["schedule"]["steps"], tuned["schedule"]["steps"]) == (5, 4)
    assert base["train_seed"] == tuned["train_seed"] == 7


def test_benchmark_too_few_boxes_fails_before_training(project, command):
    assert "red" in command.get_error_message(*GRID, "--shots", 1, 50)
    assert not (project / "grid").exists()


def test_benchmark_base_model_with_novel_class_is_rejected(project, command):
    assert "novel classes blue" in command.get_error_message(*GRID, "--shots", 1, "--base", "tuned")


def test_benchmark_changed_protocol_is_rejected(project, command):
    command(*GRID, "--shots", 1)
    before = read_results(project)
    assert "one protocol" in command.get_error_message(
        *GRID, "--shots", 2, "--cfg-options", "data.metric=voc07"
    )
    assert read_results(project) == before


def count_calls(monkeypatch, module):
    calls, forward = [], module.forward
    monkeypatch.setattr(module, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    return calls


@pytest.mark.parametrize(("frozen", "neck_passes"), [("[backbone]", 3 * 5), ("[backbone,neck]", 5)])
def test_benchmark_shared_frozen_modules_give_same_predictions(
    project, command, monkeypatch, frozen, neck_passes
):
    experiments = [*GRID, 1, 2, "--shots", 1, "--base", "base", "--cfg-options", f"model.frozen={frozen}"]
    command(*experiments)
    for metrics in (project / "grid").glob("*/*/metrics.json"):
        metrics.unlink()
    backbone, neck = count_calls(monkeypatch, ViTBackbone), count_calls(monkeypatch, DilatedPyramid)
    command(*experiments)
    assert (len(backbone), len(neck)) == (5, neck_passes)  # There are five test images.

    prediction_paths = [
        project / "grid" / experiment["predictions"] for experiment in read_results(project)["cells"]
    ]
    assert len({path.read_text() for path in prediction_paths}) == 3
    for path in prediction_paths:
        command("test", "tiny.py", path.parent, "--out", "single")
        assert (project / "single" / "predictions.json").read_text() == path.read_text()


@pytest.mark.parametrize(
    "other_scoring",
    [
        ["test", "tiny.py", "grid/tiny/1shot_seed0", "--cfg-options", "model.test_cfg.rcnn.max_per_img=1"],
        ["eval", "grid/tiny/1shot_seed0", "data/train.json"],
    ],
)
def test_benchmark_metrics_of_other_settings_are_recomputed(project, command, other_scoring):
    command(*GRID, "--shots", 1)
    predictions = project / "grid" / read_results(project)["cells"][0]["predictions"]
    before = read_results(project), predictions.read_text()
    command(*other_scoring)
    assert predictions.read_text() != before[1]
    command(*GRID, "--shots", 1)
    assert (read_results(project), predictions.read_text()) == before


def test_benchmark_concurrent_commands_merge_results(project, command, monkeypatch):
    train_experiment = benchmark._train_experiment

    def train_after_concurrent_command(experiment):
        monkeypatch.setattr(benchmark, "_train_experiment", train_experiment)
        command(*GRID, "--shots", 2)
        return train_experiment(experiment)

    monkeypatch.setattr(benchmark, "_train_experiment", train_after_concurrent_command)
    command(*GRID, "--shots", 1)
    assert sorted(experiment["shots"] for experiment in read_results(project)["cells"]) == [1, 2]


@pytest.mark.parametrize("name", ["metrics.json", "predictions.json"])
def test_test_command_user_file_is_preserved(project, command, name):
    (project / "tuned" / name).write_text("mine")
    assert "not from mmfsod" in command.get_error_message("test", "tiny.py", "tuned")
    assert (project / "tuned" / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["results.md", "results.csv", "results.tex"])
def test_benchmark_user_table_is_kept_and_stops_before_training(project, command, name):
    (project / "grid").mkdir()
    (project / "grid" / name).write_text("mine")
    assert "not from mmfsod" in command.get_error_message(*GRID, "--shots", 1)
    assert [path.name for path in (project / "grid").iterdir()] == [name]


def test_benchmark_directory_without_manifests_is_extended(project, command):
    command(*GRID, "--shots", 1)
    for manifest in (project / "grid").rglob(".mmfsod.sha256"):
        manifest.unlink()
    assert command(*GRID, "--shots", 1, 2).err.count("Training tiny") == 1
    assert "2-shot" in (project / "grid" / "results.md").read_text()


def test_test_predictions_use_ids_of_coco_label_file(project, command):
    command("test", "tiny.py", "tuned")
    ground_truth = COCO("data/test.json")
    entries = ground_truth.loadRes("tuned/predictions.json").dataset["annotations"]
    assert entries
    for entry in entries:
        assert ground_truth.imgs[entry["image_id"]]["file_name"] == entry["file_name"]
        assert ground_truth.cats[entry["category_id"]]["name"] == entry["category"]
