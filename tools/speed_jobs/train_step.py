"""Time one step of base training."""

from collections.abc import Iterator
from functools import partial

from speed_jobs import mmfsod_variant, stock
from speed_jobs.rows import Row
from speed_jobs.workload import BATCH_SIZE, NETWORKS, Workload

UNIT = f"a step of {BATCH_SIZE} images"


def run_job(workload: Workload) -> Iterator[Row]:
    for case, recipe in NETWORKS.items():
        cfg = workload.load_config(recipe)
        variants = workload.make_stock_variants(stock.train, cfg=cfg, labels=workload.base)
        train = partial(mmfsod_variant.train, workload=workload, steps=workload.repeats)
        variants["ours"] = partial(train, cfg=cfg, labels=workload.base)
        schedule = dict(schedule_steps=cfg.schedule.steps, schedule_batch=cfg.batch.total)
        yield workload.compare(case, variants, unit=UNIT, short_side=workload.short_side, **schedule)
