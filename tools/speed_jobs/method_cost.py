"""Time the overhead of HTRPN and PDC on a training step of their baseline detectors."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

from mmfsod.data.sampler import StepBatchSampler
from mmfsod.data.training_set import SampleIndex
from speed_jobs import mmfsod_variant
from speed_jobs.rows import Row
from speed_jobs.timing import Timer
from speed_jobs.train_step import UNIT
from speed_jobs.workload import BATCH_SIZE, IMAGE_COUNT, Workload

# Replaces the offset standard deviations that a base model would provide.
OFFSETS = {"model.roi_head.sampling.std": [0.1, 0.1, 0.15, 0.15]}


class SequentialBatches(StepBatchSampler):
    """Gives every round and the warm-up the same batches, because PDC's cost depends on the object count."""

    def get_batch(self, step: int) -> list[SampleIndex]:
        samples = enumerate(super().get_batch(step), start=step * self.total)
        return [sample._replace(record=index % IMAGE_COUNT) for index, sample in samples]


def train_in_order(timer: Timer, **kwargs: Any) -> None:
    with patch("mmfsod.engine.runner.StepBatchSampler", SequentialBatches):
        mmfsod_variant.train(timer, **kwargs)


def run_job(workload: Workload) -> Iterator[Row]:
    cases = {
        "HTRPN, ResNet-50, base training": (workload.base, "tfa_r101_voc_base", "htrpn_r101_voc_base", {}),
        "PDC, ViT-S, fine-tuning": (workload.shots, "imted_vit-s_voc", "pdc_vit-s_voc", OFFSETS),
    }
    steps = max(IMAGE_COUNT // BATCH_SIZE, workload.repeats)
    fields = dict(unit=UNIT, reference="baseline detector", short_side=workload.short_side)
    for case, (labels, baseline, method, overrides) in cases.items():
        train = partial(train_in_order, workload=workload, labels=labels, steps=steps)
        variants = {
            "baseline": partial(train, cfg=workload.load_config(baseline)),
            "ours": partial(train, cfg=workload.load_config(method, overrides)),
        }
        yield workload.compare(case, variants, **fields)
