"""The resolution and schedule that `fit` chooses from the data. Nothing here imports torch."""

from typing import Any

import numpy as np

from mmfsod.data.records import LabelSet
from mmfsod.data.statistics import compute_relative_box_sides

PATCH_SIZE = 14
# The maximum is lower for training, which runs the backbone on every image before the first step.
MIN_SIDE, MAX_TRAINING_SIDE, MAX_SIDE = 504, 756, 896
TARGET_BOX_SIDE = 3.75 * PATCH_SIZE
MAX_UPSCALING = 1.3


def plan_overrides(labels: LabelSet) -> dict[str, Any]:
    """Return the overrides of the default recipe that suit `labels`, by dotted key."""
    side = _select_long_side(labels)
    return {
        "test_size.long_side": side,
        "train_pipeline.0.long_side": min(side, MAX_TRAINING_SIDE),
        "schedule.steps": plan_steps(len(labels.records)),
    }


def plan_steps(image_count: int) -> int:
    """Return the length of the default recipe's schedule for a number of training images or tiles."""
    return int(np.clip(2 * image_count, 240, 2000))


def _select_long_side(labels: LabelSet) -> int:
    """Return a size that resolves the smallest class, but is not far above the images' native size."""
    target_side = TARGET_BOX_SIDE / min(compute_relative_box_sides(labels).values())
    native_side = np.median([max(record.width, record.height) for record in labels.records])
    side = np.clip(min(target_side, native_side * MAX_UPSCALING), MIN_SIDE, MAX_SIDE)
    return PATCH_SIZE * round(side / PATCH_SIZE)
