"""Lazily computed measurements that several figures share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from mmfsod.analysis.error_analysis import (
    DetectionOutcome,
    GroundTruthOutcome,
    classify_detections,
    classify_gt_boxes,
    select_top_detections,
)
from mmfsod.analysis.probes import SAMPLERS, ProbeResult, sample_records
from mmfsod.analysis.run_reader import NotApplicable, Run
from mmfsod.analysis.statistics import Negatives
from mmfsod.data.records import Detections, Record

THIS, OTHER, BASE = "this run", "other run", "base model"


class AnchorSample(NamedTuple):
    """The sampled training images and, for each sampler name, the negative anchors of each image."""

    records: list[Record]
    by_sampler: dict[str, list[Negatives]]


class ReportContext:
    """The input of every figure.

    Args:
        run: The run to report on.
        against: A second run to compare it with.
        results: The contents of results.json, if `run` is an experiment of a benchmark.
    """

    def __init__(self, run: Run, against: Run | None = None, results: dict[str, Any] | None = None) -> None:
        self.run, self.results = run, results
        self.runs = {THIS: run, OTHER: against} if against else {THIS: run}

    def describe_images(self, count: int | None = None) -> str:
        """Describe `count` (default: all) of the evaluated images, such as "300 of the 4,952 test images"."""
        total, source = len(self.run.evaluation.records), self.run.evaluation.source
        return f"{total:,} {source}" if count in (None, total) else f"{count:,} of the {total:,} {source}"

    def select_classes(self, max_count: int) -> tuple[list[str], str]:
        """Apply `limit_classes` to the classes that have an AP50."""
        per_class = self.run.evaluation.metrics["per_class"]
        return self.limit_classes(
            [name for name, values in per_class.items() if values["AP50"] is not None], max_count
        )

    def limit_classes(self, classes: Sequence[str], max_count: int) -> tuple[list[str], str]:
        """Return at most `max_count` classes, novel ones first, and a caption note if any were omitted."""
        note = (
            f" Only {max_count} of the {len(classes)} classes are shown." if len(classes) > max_count else ""
        )
        return sorted(classes, key=lambda name: name not in self.run.novel_classes)[:max_count], note

    @cached_property
    def comparable_runs(self) -> dict[str, Run]:
        """This run, and the other run if it was evaluated on the same images."""
        images = [{record.name for record in run.evaluation.records} for run in self.runs.values()]
        return self.runs if images[0] == images[-1] else {THIS: self.run}

    @cached_property
    def top_by_image(self) -> dict[str, dict[str, Detections]]:
        """Each run's top detections, by image name."""
        top = {}
        for title, run in self.runs.items():
            records, detections, classes = run.evaluation[:3]
            selected = select_top_detections(records, detections, classes)
            top[title] = {record.name: predicted for record, predicted in zip(records, selected, strict=True)}
        return top

    @cached_property
    def detection_outcomes(self) -> dict[str, list[DetectionOutcome]]:
        """The outcome of each top detection, for each comparable run."""
        outcomes: dict[str, list[DetectionOutcome]] = {title: [] for title in self.comparable_runs}
        for title, run in self.comparable_runs.items():
            for record in run.evaluation.records:
                outcomes[title] += classify_detections(
                    record, self.top_by_image[title][record.name], run.evaluation.classes
                )
        return outcomes

    @cached_property
    def probe_results(self) -> dict[str, dict[str, ProbeResult]]:
        """Each available model's probe results on one sample of the evaluated images, by image name."""
        probes = {THIS: self.run.probe}
        for title, run in ((BASE, self.run.base), (OTHER, self.runs.get(OTHER))):
            if run and run.model_file.is_file():
                probes[title] = run.probe
        results: dict[str, dict[str, ProbeResult]] = {title: {} for title in probes}
        for record in sample_records(self.run.evaluation.records, 400, 35, "Proposals"):
            for title, probe in probes.items():
                results[title][record.name] = probe.probe_image(record)
        return results

    @cached_property
    def gt_outcomes(self) -> tuple[list[GroundTruthOutcome], int]:
        """The ground-truth outcomes and their image count: of the probed images, or of all without a
        model.
        """
        records, _, classes = self.run.evaluation[:3]
        try:
            proposals = {name: result.proposals for name, result in self.probe_results[THIS].items()}
            records = [record for record in records if record.name in proposals]
        except NotApplicable:
            proposals = {}
        outcomes, top = [], self.top_by_image[THIS]
        for record in records:
            outcomes += classify_gt_boxes(record, top[record.name], classes, proposals.get(record.name))
        return outcomes, len(records)

    @cached_property
    def rpn_stage(self) -> Run:
        """The stage for HTRPN's figures: the first that has a `potential_thr`, or else the first."""
        return min(self.run.stages, key=lambda stage: get_potential_thr(stage) is None)

    @cached_property
    def anchors(self) -> AnchorSample:
        """The negative anchors of both samplers on a sample of `rpn_stage`'s training images."""
        stage, sample = self.rpn_stage, AnchorSample([], {name: [] for name in SAMPLERS})
        probe = stage.probe
        torch.manual_seed(0)
        for record in sample_records(stage.training_set.records, 1000, 30, "Anchors"):
            sample.records.append(record)
            for name, negatives in probe.sample_negatives(record, stage.get_withheld_boxes(record)).items():
                sample.by_sampler[name].append(negatives)
        return sample


def get_potential_thr(stage: Run) -> float | None:
    """Return the `potential_thr` of the stage's RPN, or None if it does not relabel anchors."""
    return getattr(stage.probe.model.rpn_head, "potential_thr", None)
