"""Measure `mmfsod fit` from five labeled images per class. Each result is a mean over the seeds.

    python tools/measure_fit.py BCCD --others VOC2007/JPEGImages
    python tools/measure_fit.py aquarium --part valid --add penguin shark --others VOC2007/JPEGImages

time     seconds of the whole `mmfsod fit` command, with an empty feature cache
ap       AP50, as `mmfsod eval` gives it
partial  AP50 with all but ten boxes per class deleted from the same images
f1       F1 at the default threshold and at the best one, over all classes' boxes at IoU 0.5
others   detections per image on the images in --others, which contain none of the classes
add      AP50 of the other classes before and after the --add classes are added, and of the added ones
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from mmfsod import FewShotDetector, keep_freed_memory
from mmfsod.cli import _options
from mmfsod.config.schema import FeatureCacheConfig
from mmfsod.data.formats import load_dataset
from mmfsod.data.formats.coco import write_coco_json
from mmfsod.data.records import LabelSet, Record
from mmfsod.evaluation import read_predictions
from mmfsod.evaluation.matching import IGNORED, TRUE_POSITIVE, match_image
from mmfsod.inference.predictor import move_model_to_device

METRIC_NAMES = ("time", "ap", "partial", "f1", "others", "add")
IMAGES_PER_CLASS, PARTIAL_BOX_COUNT, OTHER_IMAGE_COUNT = 5, 10, 50


def sample_images(labels: LabelSet, seed: int) -> dict[str, list[Record]]:
    """Sample five images per class that contain it and were not sampled for another class, with all boxes."""
    pool = sorted(labels.records)
    random.Random(seed).shuffle(pool)
    sampled = {}
    for name in labels.classes:
        sampled[name] = [r for r in pool if any(box.label == name for box in r.boxes)][:IMAGES_PER_CLASS]
        pool = [record for record in pool if record not in sampled[name]]
    return sampled


def select_images(sampled: dict[str, list[Record]], classes: Collection[str]) -> LabelSet:
    """Return the images sampled for `classes`, without the boxes of other classes."""
    records = [record for name in classes for record in sampled[name]]
    filtered = [r._replace(boxes=tuple(box for box in r.boxes if box.label in classes)) for r in records]
    return LabelSet(tuple(classes), filtered)


def subsample_boxes(labels: LabelSet, seed: int) -> LabelSet:
    """Keep a random sample of at most `PARTIAL_BOX_COUNT` boxes per class."""
    retained = set()
    for name in labels.classes:
        boxes = [(r.name, box) for r in labels.records for box in r.boxes if box.label == name]
        retained.update(random.Random(seed).sample(boxes, min(PARTIAL_BOX_COUNT, len(boxes))))
    records = [r._replace(boxes=tuple(b for b in r.boxes if (r.name, b) in retained)) for r in labels.records]
    return LabelSet(labels.classes, records)


def compute_f1_scores(detector: FewShotDetector, test: LabelSet) -> dict[str, float]:
    detections = read_predictions(detector.path.with_name("predictions.json"), test.records, detector.classes)
    pairs = zip(test.records, detections, strict=True)
    outcomes = np.concatenate([match_image(*pair, detector.classes).outcomes for pair in pairs])
    scores = np.concatenate([image.scores for image in detections])[outcomes != IGNORED]
    true_positives = np.cumsum(outcomes[outcomes != IGNORED][np.argsort(-scores)] == TRUE_POSITIVE)
    boxes = sum(box.is_target for record in test.records for box in record.boxes)
    f1 = np.append(0, 200 * true_positives / (boxes + np.arange(1, len(true_positives) + 1)))
    default, best = f1[(scores >= detector.info.score_thr).sum()], f1.max()
    threshold = np.append(1, np.sort(scores)[::-1])[f1.argmax()]
    return {"F1": default, "best F1": best, "F1 gap": best - default, "best threshold": threshold}


class Trial:
    """Trains and evaluates the models of one seed, each in a separate directory."""

    def __init__(self, args: argparse.Namespace, seed: int, directory: Path, test: LabelSet) -> None:
        self.args, self.seed, self.directory, self.test = args, seed, directory, test
        write_coco_json(directory / "test" / "labels.json", test)

    def write_labels(self, name: str, labels: LabelSet) -> Path:
        path = self.directory / f"{name}-labels" / "labels.json"
        write_coco_json(path, labels)
        return path

    def fit(self, name: str, labels: LabelSet, add_to: Path | None = None) -> FewShotDetector:
        data, out = self.write_labels(name, labels), self.directory / name
        overrides = _options.parse_overrides(self.args)
        return FewShotDetector.fit(data, out, seed=self.seed, add_to=add_to, overrides=overrides)

    def time_fit(self, name: str, labels: LabelSet) -> float:
        command = [
            "fit",
            self.write_labels(name, labels),
            "--out",
            self.directory / name,
            "--seed",
            self.seed,
        ]
        options = ["--cfg-options", *self.args.cfg_options] if self.args.cfg_options else []
        env = os.environ | {"MMFSOD_CACHE": str(self.directory / "cache")}
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "mmfsod", *map(str, command), *options], env=env, check=True)
        return time.perf_counter() - start

    def evaluate(self, detector: FewShotDetector) -> dict[str, Any]:
        # Every model has the same backbone, so its features of the test images are cached.
        move_model_to_device(detector.model, feature_cache=FeatureCacheConfig())
        return detector.evaluate(self.directory / "test" / "labels.json", detector.path.parent)

    def measure_metrics(self, sampled: dict[str, list[Record]]) -> Iterator[tuple[str, float]]:
        requested, labels = set(self.args.figures), select_images(sampled, sampled)
        if "time" in requested:
            yield "seconds", self.time_fit("full", labels)
        if requested & {"ap", "f1", "others"}:
            path = self.directory / "full"
            detector = FewShotDetector.load(path) if "time" in requested else self.fit("full", labels)
            metrics = self.evaluate(detector)
            yield "AP50", metrics["AP50"]
            yield from ((f"AP50 {name}", compute_mean_ap(metrics, [name])) for name in labels.classes)
            if "f1" in requested:
                yield from compute_f1_scores(detector, self.test).items()
            if "others" in requested and self.args.others:
                paths = sorted(self.args.others.glob("*.jpg"))[:OTHER_IMAGE_COUNT]
                yield "boxes on other photos", fmean(len(detector.predict(path).scores) for path in paths)
        if "partial" in requested:
            detector = self.fit("partial", subsample_boxes(labels, self.seed))
            yield "partly labelled AP50", self.evaluate(detector)["AP50"]
        if "add" in requested and self.args.add:
            old = [name for name in sampled if name not in self.args.add]
            first = self.fit("old", select_images(sampled, old))
            before = compute_mean_ap(self.evaluate(first), old)
            after = self.evaluate(self.fit("added", select_images(sampled, self.args.add), first.path))
            yield "old classes before adding", before
            yield "cost of adding", before - compute_mean_ap(after, old)
            yield "added classes", compute_mean_ap(after, self.args.add)


def compute_mean_ap(metrics: dict[str, Any], classes: Sequence[str]) -> float:
    scored = [ap for name in classes if (ap := metrics["per_class"][name]["AP50"]) is not None]
    return fmean(scored or [float("nan")])


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--part", help="the subset to evaluate on (default: as in mmfsod eval)")
    tune_help = "evaluate on N unused training images instead"
    parser.add_argument("--tune", type=int, nargs="?", const=100, metavar="N", help=tune_help)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--figures", nargs="+", choices=METRIC_NAMES, default=METRIC_NAMES)
    parser.add_argument("--others", type=Path, metavar="DIR", help="JPEG images with none of the classes")
    parser.add_argument("--add", nargs="+", metavar="CLASS", help="the classes to add to a model of the rest")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()

    dataset = load_dataset(args.data)
    training, results = dataset.training_part(), dict[str, list[float]]()
    for seed in args.seeds:
        sampled = sample_images(training, seed)
        if args.tune:
            # One order for all seeds, so that they share most images and their cached features.
            used = {record for records in sampled.values() for record in records}
            shuffled = random.Random("tune").sample(sorted(training.records), len(training.records))
            test = LabelSet(training.classes, [r for r in shuffled if r not in used][: args.tune])
        else:
            test = dataset.get_subset(args.part) if args.part else dataset.get_evaluation_subset()
        with tempfile.TemporaryDirectory() as directory:
            for name, value in Trial(args, seed, Path(directory), test).measure_metrics(sampled):
                results.setdefault(name, []).append(value)
                print(f"seed {seed}: {name} {value:.2f}", file=sys.stderr)
    for name, values in results.items():
        print(f"{name:<28}{fmean(values):7.2f}   ({', '.join(f'{value:.2f}' for value in values)})")


if __name__ == "__main__":
    main()
