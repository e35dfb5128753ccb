import json
import math
import warnings
from pathlib import Path

import pytest
import tiny
import torch

from mmfsod.data.records import Record
from mmfsod.data.sampler import StepBatchSampler
from mmfsod.ops import precision
from mmfsod.storage.model_file import read_model_info

BASE = ("train", "tiny_base.py", "--work-dir", "run", "--cfg-options")
TUNE = ("train", "tiny.py", "--base", "base", "--work-dir", "run", "--cfg-options")
pytestmark = pytest.mark.usefixtures("project")


def read_info(run):
    return read_model_info(Path(run, "model.safetensors"))


def test_train_default_directories_link_both_stages(command):
    command("train", "tiny_base.py")
    command("train", "tiny.py", "--shots", 1, "--seed", 4)
    run = Path("work_dirs/tiny_1shot_seed4")
    assert "blue" in command("test", "tiny.py", run, "--show-dir", "drawings").out
    files = [
        ".mmfsod.sha256",
        "config.json",
        "log.jsonl",
        "metrics.json",
        "model.safetensors",
        "predictions.json",
        "shots.json",
    ]
    assert sorted(path.name for path in run.iterdir()) == files
    assert len(list(Path("drawings").iterdir())) == 5
    assert len(json.loads((run / "shots.json").read_text())["annotations"]) == 3
    base, tuned = read_info("work_dirs/tiny_base"), read_info(run)
    assert (base.classes, tuned.classes) == (["red", "green"], ["red", "green", "blue"])
    assert tuned.model["roi_head"]["sampling"]["std"] == base.offsets["std"]


def test_train_80_steps_reaches_minimum_ap(command):
    wider = ["model.neck.out_channels=16", "model.roi_head.bbox_head.fc_out_channels=32"]
    command(*BASE, "schedule.steps=80", "schedule.milestones=cosine", "log_every=20", *wider)
    command("test", "tiny_base.py", "run")
    assert json.loads(Path("run/metrics.json").read_text())["bAP50"] > 40


def test_train_frozen_backbone_alone_is_unchanged():
    base, tuned = tiny.load_weights("base"), tiny.load_weights("tuned")
    assert {name for name in base if torch.equal(base[name], tuned[name])} == {
        name for name in base if name.startswith("backbone.")
    }


def test_transfer_reordered_classes_match_by_name(command):
    command(*TUNE, "data.base=green,red", "optim_wrapper.optimizer.lr=0", "schedule.steps=1")
    assert read_info("run").classes == ["green", "red", "blue"]
    base, tuned, head = tiny.load_weights("base"), tiny.load_weights("run"), "roi_head.bbox_head"
    for name in ("weight", "bias"):
        assert torch.equal(tuned[f"{head}.fc_cls.{name}"][[1, 0, 3]], base[f"{head}.fc_cls.{name}"])
        assert torch.equal(
            tuned[f"{head}.fc_reg.{name}"][[4, 5, 6, 7, 0, 1, 2, 3]], base[f"{head}.fc_reg.{name}"]
        )
    assert 0 < tuned[f"{head}.fc_cls.weight"][2].abs().max() < 0.05
    assert torch.equal(tuned["rpn_head.rpn_cls.weight"], base["rpn_head.rpn_cls.weight"])


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("base_model=tuned", "trained on the novel classes blue"),
        ("data.base=[red]", "other base classes"),
        ("model.neck.out_channels=4", "does not fit"),
        ("model.neck.dilations=[1,1]", "only one of the two has"),
        ("model.rpn_head.anchor_generator.scales=[3]", "anchors.scales: [2] -> [3]"),
        ("base_model=nowhere", "no model at nowhere"),
        ("base_model=None", "mmfsod train"),
    ],
)
def test_train_mismatched_base_model_is_rejected(option, cause, command):
    assert cause in command.get_error_message("train", "tiny.py", "--cfg-options", "base_model=base", option)


def test_test_command_other_split_is_rejected(command):
    assert "novel classes are red" in command.get_error_message(
        "test", "tiny.py", "tuned", "--cfg-options", "data.novel=red"
    )


@pytest.mark.parametrize("per_device", [1, 2, 3])
@pytest.mark.parametrize("milestones", ["[4,5]", "cosine"])
def test_schedule_with_accumulation_counts_optimizer_steps(per_device, milestones, command, monkeypatch):
    rates, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda o: rates.append(o.param_groups[0]["lr"]) or step(o))
    command(*BASE, "batch.total=3", f"batch.per_device={per_device}", f"schedule.milestones={milestones}")
    warmup = [0.1, 0.4, 0.7, 1, 1, 1]
    cosine = [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    decay = cosine if milestones == "cosine" else [1, 1, 1, 1, 0.1, 0.01]
    assert rates == pytest.approx([0.01 * w * d for w, d in zip(warmup, decay, strict=True)])
    rows = tiny.read_log_rows("run")
    assert [(row["step"], row["lr"]) for row in rows] == list(enumerate(rates, 1))
    assert {row["anchors_active"] + row["anchors_negative"] + row["anchors_potential"] for row in rows} == {
        48
    }


def test_contrast_halve_at_counts_optimizer_steps(command):
    options = ["batch.per_device=1", "optim_wrapper.optimizer.lr=0", "model.roi_head.contrast.min_iou=0"]
    command(*BASE, *options)
    command(*BASE, *options, "model.roi_head.contrast.halve_at=[]", "--work-dir", "constant")
    pairs = zip(tiny.read_log_rows("run"), tiny.read_log_rows("constant"), strict=True)
    ratios = [halved["loss_contrast"] / constant["loss_contrast"] for halved, constant in pairs]
    assert ratios == pytest.approx([1, 1, 1, 0.5, 0.5, 0.5])


def test_batch_sampler_sharded_epochs_cover_all_records():
    records = [Record(str(index), Path(), 10, 5 + 10 * (index % 2)) for index in range(20)]
    batches = list(StepBatchSampler(records, 5, 16, seed=3))
    assert sorted(index.record for batch in batches for index in batch) == sorted(list(range(20)) * 4)
    assert all(len({index.record % 2 for index in batch}) == 1 for batch in batches)
    shards = zip(*(StepBatchSampler(records, 5, 16, 3, rank, 3) for rank in range(3)), strict=True)
    assert [first + second + third for first, second, third in shards] == batches


@pytest.mark.parametrize("native", [True, False])
def test_train_amp_loss_approximates_float32(native, command, monkeypatch):
    """Without it a GPU uses float16 with loss scaling, and a CPU stays in float32."""
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: native)
    command("train", "tiny_base.py", "--work-dir", "run", "--amp")
    loss, exact = tiny.read_log_rows("run")[0]["loss"], tiny.read_log_rows("base")[0]["loss"]
    assert loss == pytest.approx(exact, rel=0.25)
    assert (loss != exact) == (native or torch.cuda.is_available())


def test_train_tensorboard_backend_receives_log_rows(command):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    Path("board.py").write_text(
        '_base_ = "tiny_base.py"\nvis_backends = [dict(type="TensorboardVisBackend")]\n'
    )
    command("train", "board.py", "--work-dir", "run")
    events = reader.EventAccumulator("run/vis_data").Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events] == pytest.approx(
        [row["loss"] for row in tiny.read_log_rows("run")]
    )


def test_train_default_run_prints_only_progress(command):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tiny.mmfsod.compat.silence_stack_warnings()
        output = command(*TUNE, "log_every=3", "checkpoint_every=3", "model.rpn_head.potential_thr=0.0")
        assert command("test", "tiny.py", "run").err == ""
    assert [str(warning.message) for warning in caught if "fork" not in str(warning.message)] == []
    assert output.out == f"Model: {Path('run/model.safetensors')}\n"
    assert [line.split()[:2] for line in output.err.splitlines()] == [
        ["Training", "tiny"],
        ["step", "3/6"],
        ["step", "6/6"],
    ]


def test_train_local_weights_path_is_not_stored(command, project):
    backbone = {
        k.removeprefix("backbone.vit."): v for k, v in tiny.load_weights("base").items() if "backbone" in k
    }
    torch.save(backbone, "vit.pth")
    command(*BASE, f"model.backbone.pretrained={project / 'vit.pth'}", "model.frozen=[backbone]")
    assert str(project.parent) not in repr(read_info("run"))
    Path("vit.pth").unlink()
    command("test", "tiny_base.py", "run")


def test_train_base_without_matcher_requires_overrides(project, command):
    options = ["--cfg-options", "model.roi_head.scorer.matcher=None", "model.roi_head.scorer.bank.size=2048"]
    command("train", "proto_base.py", "--work-dir", "older", *options)
    tuning = ["train", "proto.py", "--base", "older", "--shots", 1, "--seed", 0]
    assert "matcher" in command.get_error_message(*tuning, "--work-dir", "refused")
    command(*tuning, "--work-dir", "upgraded", *options)
    bank = "roi_head.scorer.bank.features"
    assert tiny.load_weights("upgraded")[bank].equal(tiny.load_weights("older")[bank])
