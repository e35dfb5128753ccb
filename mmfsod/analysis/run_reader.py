"""Lazy access to a run directory. Reading data that the run lacks raises `NotApplicable`."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mmfsod.analysis.probes import Probe, sample_records
from mmfsod.config.schema import RunConfig
from mmfsod.data.benchmarks import Benchmark, load_benchmark
from mmfsod.data.formats.coco import read_coco_json
from mmfsod.data.records import Box, Detections, LabelSet, Record
from mmfsod.data.training_set import build_inference_example, read_record_image
from mmfsod.errors import UserError
from mmfsod.evaluation import evaluate, read_predictions
from mmfsod.files import compute_file_checksum, read_json
from mmfsod.inference.predictor import detect_image, open_model
from mmfsod.models import BatchedRoIHead, BatchedRPNHead
from mmfsod.storage.filenames import (
    CONFIG_FILE,
    LOG_FILE,
    METRICS_FILE,
    MODEL_FILE,
    PREDICTIONS_FILE,
    SHOTS_FILE,
    TEST_LABELS_FILE,
)
from mmfsod.storage.results import warn_if_modified
from mmfsod.storage.run_directory import read_run_config


class NotApplicable(Exception):
    """The run lacks the data for a figure. The message is shown in the report."""


class Evaluation(NamedTuple):
    """Evaluated images with their detections and metrics. `source` describes the images in captions."""

    records: list[Record]
    detections: list[Detections]
    classes: list[str]
    metrics: dict[str, Any]
    source: str


class Run:
    """A base, fine-tuning or `fit` run, or the output of an evaluation.

    Args:
        cfg: The contents of config.json; None for an evaluation.
        directory: The run directory, or None if only the model file is known.
        model_file: The path of the model, which may not exist.
    """

    def __init__(self, cfg: RunConfig | None, directory: Path | None, model_file: Path) -> None:
        self.cfg, self.directory, self.model_file = cfg, directory, model_file
        self.is_base_stage = cfg is not None and cfg.stage == "base"
        self.stage_name = "base training" if self.is_base_stage else "fine-tuning"

    @classmethod
    def open(cls, directory: Path, data_root: Path | None = None) -> Run:
        """Open `directory`, with `data_root` replacing the stored data root. Raises `UserError` if it is
        no run.
        """
        cfg = _find_run_config(directory)
        if not cfg and not (directory / TEST_LABELS_FILE).is_file():
            raise UserError(f"{directory} contains no run of train, fit, eval, benchmark or demo.")
        if cfg and cfg.data:
            root = data_root or cfg.data.get("root", "data")
            cfg = cfg.replace({"data.root": root})
            if not Path(root).is_dir():
                raise UserError(f"The data of {directory} is not in {root}. Set --data-root.")
        for name in (SHOTS_FILE, METRICS_FILE, PREDICTIONS_FILE, TEST_LABELS_FILE):
            warn_if_modified(directory / name)
        return cls(cfg, directory, directory / MODEL_FILE)

    @cached_property
    def benchmark(self) -> Benchmark | None:
        return load_benchmark(self.cfg.data) if self.cfg and self.cfg.data else None

    @property
    def novel_classes(self) -> tuple[str, ...]:
        return self.benchmark.novel_classes if self.benchmark and not self._is_evaluated else ()

    @cached_property
    def base(self) -> Run | None:
        """The run of the base model, if that file still exists and its checksum matches."""
        if not self.cfg or not (path := Path(self.cfg.base_model or "")).is_file():
            return None
        if compute_file_checksum(path) != self.cfg.base_checksum:
            return None
        base_cfg = _find_run_config(path.parent) if self.benchmark else None
        base = Run(base_cfg or self.cfg.replace({"stage": "base"}), path.parent if base_cfg else None, path)
        base.benchmark = self.benchmark
        return base

    @property
    def stages(self) -> list[Run]:
        """The training stages whose images are known, in order."""
        return [self.base, self] if self.base and self.benchmark else [self]

    @cached_property
    def log(self) -> list[dict[str, float]]:
        path = self._find_file(LOG_FILE)
        try:
            # An unterminated last line is from a run that was killed, or is still writing it.
            return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path else []
        except ValueError as error:
            raise UserError(f"{path} is not a training log ({error}). Restore or delete it.") from error

    @cached_property
    def probe(self) -> Probe:
        if not self.model_file.is_file():
            raise NotApplicable("The directory contains no finished model.")
        precision, cache = (self.cfg.precision, self.cfg.feature_cache) if self.cfg else ("auto", None)
        model, info = open_model(self.model_file, precision, cache)
        if not (isinstance(model.rpn_head, BatchedRPNHead) and isinstance(model.roi_head, BatchedRoIHead)):
            raise NotApplicable("This figure needs a model with a BatchedRPNHead and a BatchedRoIHead.")
        return Probe(model, info.test_size, info.value_ranges)

    @cached_property
    def training_set(self) -> LabelSet:
        """The labels that this stage trained on."""
        if self.cfg and self.benchmark and self.is_base_stage:
            benchmark = self.benchmark.hold_out_validation() if self.cfg.val_interval else self.benchmark
            return benchmark.base_training_set(self.cfg.drop_images_with_novel)
        if not (path := self._find_file(SHOTS_FILE)):
            raise NotApplicable("The directory does not record the training images.")
        shots = read_coco_json(path)
        # The data may have moved since the file was written.
        records = [r._replace(path=self._full_records.get(r.name, r).path) for r in shots.records]
        return LabelSet(shots.classes, records)

    def get_withheld_boxes(self, record: Record) -> list[Box]:
        """Return the objects of a training image whose labels were withheld from this stage."""
        boxes = self._full_records.get(record.name, record).boxes
        return [box for box in boxes if box not in record.boxes and not box.crowd]

    @cached_property
    def evaluation(self) -> Evaluation:
        """The stored test results or, for an untested model, its results on a sample of images."""
        if self._is_evaluated and (path := self._find_file(TEST_LABELS_FILE)):
            records, subset = read_coco_json(path).records, "test"
        elif self.benchmark:
            records, subset = self.benchmark.test_set().records, "test"
        else:
            records, subset = self.training_set.records, "training"
        metrics_file, predictions_file = self._find_file(METRICS_FILE), self._find_file(PREDICTIONS_FILE)
        if subset == "test" and metrics_file and predictions_file:
            metrics = read_json(metrics_file)
            classes = list(metrics["per_class"])
            detections = read_predictions(predictions_file, records, classes)
            note = f" ({metrics['trained_on']:,} of them trained on)" if metrics.get("trained_on") else ""
            return Evaluation(records, detections, classes, metrics, f"test images{note}")

        model, size = self.probe.model, self.probe.test_size
        classes, sampled, detections = list(model.classes), [], []
        for record in sample_records(records, 300, 20, "Detecting"):
            sampled.append(record)
            image = read_record_image(record._replace(value_ranges=self.probe.value_ranges))
            detections.append(detect_image(model, build_inference_example(image, size)))
        if not any(box.label in classes and box.is_target for record in sampled for box in record.boxes):
            raise NotApplicable("The run is untested, and the sampled images contain none of its classes.")
        metrics = evaluate(LabelSet(model.classes, sampled), detections, classes, "voc07", self.novel_classes)
        metrics["protocol"] = self.benchmark.protocol if self.benchmark else {}
        source = {
            "test": "sampled test images (the run has not been tested)",
            "training": "training images (the run has no test labels, so this overestimates accuracy)",
        }
        return Evaluation(sampled, detections, classes, metrics, source[subset])

    @cached_property
    def _is_evaluated(self) -> bool:
        """Whether the latest metrics come from `mmfsod eval` rather than the benchmark's test set."""
        path = self._find_file(METRICS_FILE)
        return path is not None and "part" in read_json(path)

    @cached_property
    def _full_records(self) -> dict[str, Record]:
        return {r.name: r for r in self.benchmark.training_set().records} if self.benchmark else {}

    def _find_file(self, name: str) -> Path | None:
        return self.directory / name if self.directory and (self.directory / name).is_file() else None


def _find_run_config(directory: Path) -> RunConfig | None:
    """Return None if `directory` has no config.json, or has another program's."""
    path = directory / CONFIG_FILE
    content = read_json(path) if path.is_file() else None
    is_run = isinstance(content, dict) and {"recipe", "stage", "data"} <= content.keys()
    return read_run_config(path) if is_run else None
