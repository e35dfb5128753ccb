"""Time inference from an image file to boxes in host memory, one file at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from mmfsod import FewShotDetector, keep_freed_memory
from speed_jobs import mmfsod_variant, stock
from speed_jobs.rows import Row
from speed_jobs.timing import Timer, time_variants
from speed_jobs.workload import NETWORKS, Workload


def run_job(workload: Workload) -> Iterator[Row]:
    images = [record.path for record in islice(cycle(workload.base.records), workload.repeats)]
    for case, recipe in NETWORKS.items():
        cfg = workload.load_config(recipe)
        model = mmfsod_variant.write_model(workload, cfg)
        variants = workload.make_stock_variants(stock.infer, path=model, images=images)
        variants["ours"] = partial(_infer, path=model, images=images)
        timings = time_variants(variants, workload.rounds)
        boxes = {name: timing.result / len(images) for name, timing in timings.items()}
        short_side = cfg.test_size["short_side"]
        yield workload.make_row(case, timings, unit="an image", short_side=short_side, boxes=boxes)


def _infer(timer: Timer, path: Path, images: Sequence[Path]) -> int:
    keep_freed_memory()  # As the commands do.
    detector = FewShotDetector.load(path)
    return timer.repeat(lambda: sum(len(detector.predict(i, 0).scores) for i in images), len(images))
