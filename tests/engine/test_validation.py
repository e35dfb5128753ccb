"""`val_interval`, and the models that a run keeps."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch

from mmfsod.data.benchmarks import load_benchmark
from mmfsod.engine import validation
from mmfsod.errors import UserError
from mmfsod.storage.model_file import read_model_info

BASE = ("train", "tiny_base.py", "--work-dir", "run", "--cfg-options")
TUNE = ("train", "tiny.py", "--work-dir", "tuning", "--cfg-options", "val_interval=3")
pytestmark = pytest.mark.usefixtures("project")


def read_info(run):
    return read_model_info(Path(run, "model.safetensors"))


def write_subset(name, source, indices):
    labels = json.loads(Path(f"data/{source}.json").read_text())
    labels["images"] = [image for image in labels["images"] if image["id"] in indices]
    labels["annotations"] = [box for box in labels["annotations"] if box["image_id"] in indices]
    Path(f"data/{name}.json").write_text(json.dumps(labels))


def test_validation_scores_equal_test_scores_of_kept_models(command):
    write_subset("fit", "train", range(6))
    write_subset("val", "train", range(6, 9))
    data = ("data.root=data", "data.train=fit.json")
    options = ["schedule.steps=40", "schedule.milestones=[]", "model.neck.out_channels=16", "log_every=50"]
    ema = "custom_hooks=[{'type':'EMAHook','momentum':0.3}]"
    log = command(*BASE, *data, *options, ema, "data.val=val.json", "val_interval=15", "keep_last=2").err
    rows = {row["step"]: row for row in tiny.read_log_rows("run") if "val_AP" in row}
    assert list(rows) == [15, 30, 40] and rows[40]["val_AP50"] > 0
    assert f"validation  AP {rows[40]['val_AP']:.1f}" in log
    assert sorted(path.parent.name for path in Path("run").glob("*/model.*")) == [
        "best",
        "step_30",
        "step_40",
    ]
    best_step = max(rows, key=lambda step: rows[step]["val_AP"])
    for name, step in {"best": best_step, "step_30": 30, ".": 40}.items():
        command("test", "tiny_base.py", f"run/{name}", "--cfg-options", *data, "data.test=val.json")
        metrics = json.loads(Path("run", name, "metrics.json").read_text())
        assert metrics["AP"] == pytest.approx(rows[step]["val_AP"]) and read_info(f"run/{name}").offsets
    # Validation itself changes no weight.
    command(*BASE, *data, *options, ema, "--work-dir", "unvalidated")
    if not torch.cuda.is_available():
        tiny.assert_same_weights("run", "unvalidated")


def test_validation_best_model_survives_later_steps_and_resuming(command, monkeypatch):
    scores, evaluate = iter([10, 30, 20, 30, 5, 1]), validation.evaluate
    monkeypatch.setattr(validation, "evaluate", lambda *args: evaluate(*args) | {"AP50": next(scores)})
    run = (*BASE, "val_interval=1", "val_metric=AP50", "keep_last=0", "--resume")
    tiny.run_until_interrupted(command, monkeypatch, run, 2)
    Path("run/best/model.safetensors").unlink()  # As if a kill had followed the checkpoint.
    assert "Best validation AP50: 30.0 at step 2" in command(*run).err
    assert read_info("run/best").provenance["steps"] == 2 and not list(Path("run").glob("step_*"))
    assert read_info("run").provenance["steps"] == 6


def test_validation_images_reach_neither_stage(command):
    assert "validation images" in command.get_error_message(*TUNE, "--base", "base")
    command(*BASE, "val_interval=6")
    assert read_info("run").provenance["images"] == 7
    command(*TUNE, "--base", "run/best")
    shots = {image["file_name"] for image in json.loads(Path("tuning/shots.json").read_text())["images"]}
    assert shots.isdisjoint({"train0.png", "train5.png"})
    assert "val_nAP" in tiny.read_log_rows("tuning")[-1]
    command("test", "tiny.py", "tuning/step_3")
    protocol = json.loads(Path("tuning/step_3/metrics.json").read_text())["protocol"]
    assert (protocol["train"], protocol["step"]) == ("train.json, less the validation images", 3)
    command("train", "tiny.py", "--base", "run", "--work-dir", "unvalidated")


def test_keep_last_without_validation_keeps_models_of_checkpoints(command):
    command(*BASE, "keep_last=2")
    assert sorted(path.parent.name for path in Path("run").glob("*/model.*")) == ["step_4", "step_6"]
    tiny.assert_same_weights("run", "run/step_6")
    for name in ("model.safetensors", "checkpoint.pt"):
        Path("run", name).unlink()
    assert "from another run" in command.get_error_message(*BASE, "keep_last=2")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["val_interval=2", "data.val=test.json"], "test set"),
        (["val_interval=2", "val_metric=nAP50"], "gives AP, AP50, AP75"),
        (["val_interval=2", "param_scheduler={'type':'ReduceOnPlateauLR'}"], "ReduceOnPlateauLR is 'loss'"),
        (["val_metric=AP"], "without val_interval"),
        (["val_dataloader={}"], "val_interval"),
    ],
)
def test_validation_invalid_settings_are_rejected(options, cause, command):
    assert cause in command.get_error_message(*BASE, *options)


def test_benchmark_validated_fine_tuning_holds_out_in_base_stage(command):
    arguments = ("benchmark", "tiny.py", "--shots", 1, "--seeds", 0, "--out", "table")
    command(*arguments, "--cfg-options", "finetune.val_interval=6")
    assert read_info("table/tiny_base").provenance["images"] == 7
    assert "One table has one protocol" in command.get_error_message(*arguments)


@pytest.mark.parametrize(
    "spec",
    [
        dict(benchmark="voc", root="voc07-mini", years=2007),
        dict(benchmark="voc", root="voc07-mini", years=2007, holdout=True),
        dict(benchmark="coco", root="coco-mini"),
        dict(benchmark="custom", root="bccd", train=".", test=".", novel=["WBC"]),
    ],
)
def test_validation_set_is_disjoint_from_training_and_test_sets(spec, real_data):
    root = real_data / spec["root"]
    if spec["benchmark"] == "coco":
        root = Path(shutil.copytree(root, "coco"))
        test_images = sorted(root.rglob("val2017/*.jpg"))[:10]
        (root / "5k.txt").write_text("".join(f"{path.name}\n" for path in test_images))
    complete = load_benchmark(spec | {"root": root})
    image_count, benchmark = len(complete.training_set().records), complete.hold_out_validation()
    training = benchmark.training_set()
    subsets = [training, benchmark.validation_set(training), benchmark.test_set()]
    paths = [record.path for labels in subsets for record in labels.records]
    assert len(set(paths)) == len(paths) and all(labels.records for labels in subsets)
    assert len(complete.training_set().records) == image_count and "validation" not in complete.protocol
    if spec["benchmark"] == "voc":
        assert len(training.records) + len(subsets[1].records) == image_count
        with pytest.raises(UserError, match="no box"):  # Images of shot lists leave the validation set.
            benchmark.validation_set(complete.training_set())
