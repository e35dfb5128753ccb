"""Time TFA's 1-shot schedule by extrapolating from a few steps.

The shortest schedule is the worst case for the RoI cache. mmfsod is timed with a full cache and with a
disabled one; the schedule has one cache miss per view (a combination of image, scale and flip).
"""

from collections.abc import Iterator
from functools import partial
from statistics import median

from mmfsod.config.loader import load_config
from mmfsod.data.records import LabelSet
from speed_jobs import mmfsod_variant, stock
from speed_jobs.rows import Row
from speed_jobs.timing import time_variants
from speed_jobs.workload import BATCH_SIZE, Workload

RECIPE, SHOTS = "tfa_r101_voc", 1
# Enough steps for the warm-up to cache both flips of every image.
CACHED_STEPS = 48


def run_job(workload: Workload) -> Iterator[Row]:
    recipe = load_config(RECIPE, {"shots.k": SHOTS})
    resize, _flip = recipe.train_pipeline
    view_count = len(workload.shots.classes) * SHOTS * len(resize["short_side"]) * 2
    steps, batch = recipe.schedule.steps, recipe.batch.total

    records = [record._replace(boxes=record.boxes[:1]) for record in workload.shots.records[:BATCH_SIZE]]
    labels, cfg = LabelSet(workload.shots.classes, records), workload.load_config(RECIPE)
    train = partial(mmfsod_variant.train, workload=workload, labels=labels)
    variants = workload.make_stock_variants(stock.train, cfg=cfg, labels=labels)
    variants["ours"] = partial(train, cfg=cfg, steps=CACHED_STEPS)
    variants["filling"] = partial(train, cfg=cfg.replace({"roi_cache.max_gb": 0}), steps=workload.repeats)
    timings = time_variants(variants, workload.rounds)

    measured = {name: median(timing.seconds) for name, timing in timings.items()}
    uncached = timings.pop("filling").seconds
    for name, timing in timings.items():
        miss_times = uncached if name == "ours" else timing.seconds
        pairs = zip(miss_times, timing.seconds, strict=True)
        totals = [extrapolate_seconds(*pair, view_count, steps * batch) for pair in pairs]
        timings[name] = timing._replace(seconds=totals)
    yield workload.make_row(
        f"TFA, ResNet-50, {SHOTS} shot",
        timings,
        unit=f"{steps:,} steps of {batch} images",
        extrapolated=True,
        measured_step_s=measured,
        measured_batch=BATCH_SIZE,
        schedule_steps=steps,
        schedule_batch=batch,
        views=view_count,
        short_side=workload.short_side,
    )


def extrapolate_seconds(miss_seconds: float, hit_seconds: float, view_count: int, sample_count: int) -> float:
    """Extrapolate the time for `sample_count` training images, of which `view_count` miss the cache."""
    return (view_count * miss_seconds + (sample_count - view_count) * hit_seconds) / BATCH_SIZE
