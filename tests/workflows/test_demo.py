"""The demo runs once; the other types of report input are derived from its output."""

import json
import re
import shutil
import socket
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from mmfsod.analysis.context import ReportContext
from mmfsod.analysis.figures import accuracy, errors, potential, proposals, training
from mmfsod.analysis.run_reader import NotApplicable, Run
from mmfsod.cli import main
from mmfsod.config.loader import load_config
from mmfsod.data.formats.coco import read_coco_json, write_coco_json
from mmfsod.data.records import LabelSet
from mmfsod.data.synthetic import generate_scene
from mmfsod.data.training_set import SampleIndex, TrainingSet
from mmfsod.engine.train import train
from mmfsod.files import read_json, write_json
from mmfsod.models.dense_heads.ternary_rpn_head import POTENTIAL
from mmfsod.models.structures import Targets
from mmfsod.ownership import is_replaceable

# The last name is invalid mathtext, so matplotlib would raise if it parsed it.
SPECIAL_NAMES = {"circle": "<script>", "square": "$x_1$", "triangle": '"><b>', "star": r"$\nosuch{$"}


class Page(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((directory / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find_all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    connect = socket.socket.connect

    def connect_offline(self, address):
        # With a GPU, data loader workers transfer tensors through a Unix socket.
        if self.family != socket.AF_UNIX:
            pytest.fail("The demo used the network.")
        return connect(self, address)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", connect_offline)
        assert main(["demo", "--out", str(out)]) == 0
    return out


def copy_run(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("base", "data", "figures", "report.html"))
    return target


def test_demo_both_methods_learn_novel_classes(demo):
    assert read_json(demo / "metrics.json")["nAP50"] >= 50
    assert {"star", "cross"} <= {entry["category"] for entry in read_json(demo / "predictions.json")}
    assert len(list((demo / "pictures").glob("*.jpg"))) == 12
    assert {"loss_pdc_cls", "loss_pdc_contrast", "loss_rpn_contrast"} <= Run.open(demo).log[-1].keys()


def test_report_demo_run_is_self_contained_with_pdf_per_figure(demo):
    page = Page(demo)
    pdfs = [demo / link["href"] for link in page.find_all("a") if not link["href"].startswith("#")]
    assert len(page.find_all("figure")) == len(page.find_all("figcaption")) == len(set(pdfs)) >= 10
    assert all(pdf.read_bytes().startswith(b"%PDF") for pdf in pdfs)
    assert all(image["src"].startswith("data:image/") and image["alt"] for image in page.find_all("img"))
    assert not page.find_all("script") and not page.find_all("link")
    assert "It needs a second run" in page.text
    assert not re.search(r"\bnan\b", page.text)


def test_demo_rerun_keeps_model(demo, monkeypatch):
    monkeypatch.setattr("mmfsod.workflows.demo.write_report", lambda out: None)
    before = (demo / "model.safetensors").stat().st_mtime_ns, read_json(demo / "metrics.json")
    assert main(["demo", "--out", str(demo)]) == 0
    assert ((demo / "model.safetensors").stat().st_mtime_ns, read_json(demo / "metrics.json")) == before


def test_demo_unrelated_output_directory_is_unchanged(tmp_path, capsys):
    write_json(tmp_path / "config.json", {"recipe": "mine"})
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "Choose another --out" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize("seed", range(5))
def test_synthetic_scene_any_seed_boxes_are_tight(seed):
    image, boxes = generate_scene(np.random.default_rng(seed))
    foreground = np.asarray(image).max(2) > 160
    for box in boxes:
        left, top, right, bottom = map(int, box.xyxy)
        inside = foreground[top : bottom + 1, left : right + 1]
        assert inside.any(0).mean() > 0.95 and inside.any(1).mean() > 0.95
        inside[:] = False
    assert boxes and not foreground.any()


def test_get_withheld_boxes_base_run_returns_only_novel_labels(demo):
    base = Run.open(demo).base
    records = base.training_set.records
    assert {box.label for record in records for box in base.get_withheld_boxes(record)} == {"star", "cross"}
    assert {box.label for record in records for box in record.boxes}.isdisjoint({"star", "cross"})


def test_sample_negatives_ternary_rpn_matches_training_labels(demo):
    base = Run.open(demo).base
    model, labels = base.probe.model, base.training_set
    head, sampler = model.rpn_head, model.rpn_head.sampler
    head.potential_thr = 0.001
    torch.manual_seed(0)
    negatives = base.probe.sample_negatives(labels.records[0], [])["hierarchical"]
    assert head.sampler is sampler

    example = TrainingSet(labels, [dict(type="ResizeTo", **base.probe.test_size)])[SampleIndex(0, 0)]
    maps = model.extract_feat([example.image])
    anchors = head.sample_anchors(maps, Targets.from_samples([example.sample], model.mean.device))
    assert len(negatives.boxes) == (~anchors.positive).sum()
    rois = torch.from_numpy(np.insert(negatives.boxes / 3, 0, 0, axis=1)).to(anchors.rois)
    anchors = anchors._replace(rois=rois, positive=anchors.positive[~anchors.positive])
    is_potential = head.ternary_labels(anchors, maps, model.classify_rois) == POTENTIAL
    assert is_potential.any() and is_potential.tolist() == (negatives.confidence > 0.001).tolist()


def test_report_untested_base_run_evaluates_sample(demo):
    context = ReportContext(Run.open(demo / "base"))
    assert "has not been tested" in accuracy.plot_ap_per_class(context).caption
    caption = proposals.plot_proposal_offsets(context).caption
    assert "Novel, before" in caption and "Novel, after" not in caption
    with pytest.raises(NotApplicable, match="no shots"):
        training.plot_shots(context)


def test_report_against_other_run_counts_exclusive_detections(demo, tmp_path):
    other = copy_run(demo, tmp_path / "other")
    entries = read_json(other / "predictions.json")
    write_json(other / "predictions.json", [entry for entry in entries if entry["category"] != "star"])
    context = ReportContext(Run.open(demo), Run.open(other))
    stars = sum(
        v.error_type == "correct" and v.box.label == "star" for v in context.detection_outcomes["this run"]
    )
    assert f"only this run {stars} and only the other 0." in errors.plot_found_by_one(context).caption


def test_run_open_moved_data_and_changed_base_needs_root_and_skips_base(demo, tmp_path, capsys):
    moved = copy_run(demo, tmp_path / "moved")
    cfg = read_json(moved / "config.json")
    cfg["data"]["root"], cfg["base_checksum"] = str(tmp_path / "gone"), "another"
    write_json(moved / "config.json", cfg)
    assert main(["report", str(moved)]) == 1
    assert "--data-root" in capsys.readouterr().err
    run = Run.open(moved, demo / "data")
    assert len(run.evaluation.records) == 80 and run.stages == [run]


def test_report_benchmark_shows_ap_against_k_and_one_experiment(demo, tmp_path, monkeypatch):
    figures = {"AP against K": accuracy.plot_ap_against_shots, "AP": accuracy.plot_ap_per_class}
    monkeypatch.setattr("mmfsod.analysis.report.SECTIONS", {"Accuracy": figures})
    copy_run(demo, tmp_path / "k10")
    experiments = [
        dict(
            recipe="_ours", split=1, shots=k, seed=seed, nAP50=k + seed, predictions=f"k{k}/predictions.json"
        )
        for k in (1, 10)
        for seed in range(3)
    ]
    results = {
        "protocol": {"benchmark": "voc", "years": [2007], "train": "VOC07", "test": "t"},
        "cells": experiments,
    }
    write_json(tmp_path / "results.json", results)
    assert main(["report", str(tmp_path)]) == 0
    assert len(Page(tmp_path).find_all("figure")) == 2 and "k10, in all figures" in Page(tmp_path).text

    (axes,) = accuracy.plot_ap_against_shots(ReportContext(Run.open(demo), results=results)).grid.axes
    lines = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    assert lines[" _ours"].get_xydata().tolist() == [[1, 2], [10, 11]]
    assert list(lines[" FSCE (published) †"].get_ydata()) == [44.2, 63.4]
    interval = axes.collections[0].get_segments()[0][:, 1]
    assert interval == pytest.approx([2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5], abs=1e-3)


@pytest.mark.parametrize("name", ["report.html", "figures/ap_per_class.pdf"])
def test_report_user_file_is_kept_and_nothing_is_written(demo, tmp_path, monkeypatch, capsys, name):
    figures = {"Losses": training.plot_losses, "AP": accuracy.plot_ap_per_class}
    monkeypatch.setattr("mmfsod.analysis.report.SECTIONS", {"All": figures})
    run = copy_run(demo, tmp_path / "run")
    write_json(run / name, "mine")
    before = set(run.rglob("*"))
    assert main(["report", str(run)]) == 1
    assert f"{run / name} " in capsys.readouterr().err
    assert read_json(run / name) == "mine" and set(run.rglob("*")) == before


def test_is_replaceable_demo_outputs_without_manifests_are_recognized(demo, tmp_path):
    shutil.copytree(demo, tmp_path / "run", ignore=shutil.ignore_patterns(".*", "data", "*.safetensors"))
    assert [path for path in (tmp_path / "run").rglob("*.*") if not is_replaceable(path)] == []


def test_report_special_class_names_stay_text(demo, tmp_path):
    shots = read_coco_json(demo / "shots.json")
    renamed = [
        record._replace(
            boxes=tuple(b._replace(label=SPECIAL_NAMES.get(b.label, b.label)) for b in record.boxes)
        )
        for record in shots.records[:8]
    ]
    labels = LabelSet(tuple(SPECIAL_NAMES.get(name, name) for name in shots.classes), renamed)
    fitted, scores = tmp_path / "fit", tmp_path / "eval"
    overrides = {"data": {}, "work_dir": str(fitted), "base_model": str(demo / "base"), "schedule.steps": 25}
    train(load_config("htrpn-pdc_r18_shapes", overrides), labels)
    write_coco_json(tmp_path / "labels.json", labels)
    assert main(["eval", str(fitted), str(tmp_path / "labels.json"), "--out", str(scores)]) == 0

    for directory in (fitted, scores):
        assert main(["report", str(directory)]) == 0
        page = Page(directory)
        assert not page.find_all("script") and not page.find_all("b")
        assert set(SPECIAL_NAMES.values()) <= {image["alt"] for image in page.find_all("img")}
    assert "8 training images (the run has no test labels" in Page(fitted).text
    assert "contains no finished model" in Page(scores).text and len(Page(scores).find_all("figure")) >= 4
    with pytest.raises(NotApplicable, match="withheld"):
        potential.plot_potential_precision_recall(ReportContext(Run.open(fitted)))


def test_report_directory_without_run_is_rejected(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps([1]))
    assert main(["report", str(tmp_path)]) == 1
    assert "contains no run" in capsys.readouterr().err
