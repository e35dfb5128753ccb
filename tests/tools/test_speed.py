"""The variants of tools/speed.py do the same work, and its arithmetic is correct."""

import json
import os
from functools import partial

import pytest
import speed
import tiny
import torch
from speed_jobs import coco_eval
from speed_jobs.backbone_rate import count_flops
from speed_jobs.frozen_finetune import extrapolate_seconds
from speed_jobs.method_cost import SequentialBatches
from speed_jobs.rows import format_markdown, make_row
from speed_jobs.stock_model import build_stock_detector
from speed_jobs.timing import Timer, Timing, time_variants
from speed_jobs.workload import NETWORKS, Workload

from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.engine.initialization import initialize_model

BOXES = Box("cat", 10, 20, 200, 150), Box("dog", 90, 60, 300, 280)
LABELS = LabelSet(
    ("cat", "dog"), [Record("a", None, 500, 375, BOXES), Record("b", None, 500, 375, BOXES[:1])]
)


@pytest.mark.parametrize("recipe", NETWORKS.values())
@torch.no_grad()
def test_stock_detector_same_weights_matches_mmfsod(recipe):
    cfg = Workload(LABELS, LABELS, None, torch.device("cpu"), 1, 64, random_weights=True).load_config(recipe)
    if "vit" in recipe:
        decoder = dict(width=16, depth=1, heads=2)
        cfg = cfg.replace({"model.backbone.overrides.depth": 1, "model.roi_head.bbox_head.decoder": decoder})
    model = initialize_model(cfg, LABELS.classes, None)[0].eval()
    stock = build_stock_detector(model, cfg.model).eval()
    images, samples = tiny.build_batch([], size=(32, 64))
    predicted = model(images, samples, mode="predict")[0].pred_instances
    (expected,) = stock.test_step(dict(inputs=[images[0].flip(0)], data_samples=samples))
    assert len(predicted) == len(expected.pred_instances) > 0
    torch.testing.assert_close(predicted.scores, expected.pred_instances.scores, atol=1e-4, rtol=0)
    assert torch.cdist(predicted.bboxes, expected.pred_instances.bboxes).amin(1).median() < 0.05


def test_coco_eval_synthetic_detections_match_pycocotools():
    test = coco_eval.make_test_set(LABELS, 6)
    assert 0 < coco_eval.compute_mmfsod_ap(*test) == pytest.approx(coco_eval.compute_pycocotools_ap(*test))


def test_count_flops_vit_includes_attention():
    patches, width = 6 * 8, 8
    tokens, embedding = patches + 1, patches * 3 * 8**2 * width
    products = embedding + tokens * 12 * width**2 + 2 * tokens**2 * width
    assert count_flops(tiny.build_tiny_detector().backbone, 48, 64) == 2 * products


def test_sequential_batches_every_round_is_identical():
    batches = SequentialBatches(LABELS.records * 4, total=2, steps=12, seed=0)
    assert [[sample.record for sample in batch] for batch in batches] == [[0, 1], [2, 3], [4, 5], [6, 7]] * 3


def test_extrapolate_seconds_each_view_misses_cache_once():
    assert extrapolate_seconds(miss_seconds=3, hit_seconds=1, view_count=4, sample_count=20) == 2 * 3 + 8 * 1


def test_format_markdown_two_variants_shows_medians_and_ratio():
    timings = {"baseline": Timing([9, 6, 5], 20, None), "ours": Timing([2, 2, 2], 10, None)}
    setting = dict(hardware="H", torch="2", precision="float32", weights="random")
    row = make_row("C", timings, job="J", unit="a run", extrapolated=True, **setting)
    assert format_markdown([row]).endswith(
        "| J | C | a run, extrapolated | 6 | - | 2 | 3.0x | - | 67% | 20 / 10 |"
    )


def test_time_variants_separate_processes_failure_is_named():
    variant = partial(Timer.repeat, function=os.getpid, units=1)
    timings = time_variants({"first": variant, "second": variant}, rounds=2)
    assert len({os.getpid(), *(timing.result for timing in timings.values())}) == 3
    assert [len(timing.seconds) for timing in timings.values()] == [2, 2]
    with pytest.raises(speed.UserError, match="'broken' failed"):
        time_variants({"sound": variant, "broken": partial(Timer.repeat, function=None, units=1)}, rounds=1)


def test_speed_main_one_job_writes_json_and_table(real_data, tmp_path, monkeypatch, capsys):
    def run_job(workload):
        yield workload.make_row(
            "C", {"baseline": Timing([4], 1, None), "ours": Timing([1], 1, None)}, unit="a run"
        )

    monkeypatch.setitem(speed.JOBS, "inference", run_job)
    out = tmp_path / "speed.json"
    speed.main(["--data-root", str(real_data / "voc07-mini"), "--jobs", "inference", "--out", str(out)])
    (row,) = json.loads(out.read_text())
    assert (row["job"], row["baseline_s"], row["ours_s"]) == ("inference", 4, 1) and row["device"]
    assert "4.0x" in capsys.readouterr().out
