"""The batch of each optimizer step, as a function of the seed and the step, so that a run can resume."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from mmfsod.data.records import Record
from mmfsod.data.training_set import SampleIndex

# Images are grouped by orientation within this many steps, so that batches need little padding.
WINDOW_STEPS = 16


class StepBatchSampler:
    """A batch sampler over shuffled epochs. It yields this rank's shard of each step from `first_step`.

    Args:
        records: The training images.
        total: The batch size over all ranks.
        steps: The number of optimizer steps.
        seed: The seed of the image order and of the transforms.
        rank: This process's rank.
        world_size: The number of ranks.
    """

    def __init__(
        self, records: Sequence[Record], total: int, steps: int, seed: int, rank: int = 0, world_size: int = 1
    ) -> None:
        self.is_portrait = np.array([record.height > record.width for record in records])
        self.total, self.steps, self.seed = total, steps, seed
        # This rank's indices in a batch. The range can be empty if `world_size` exceeds `total`.
        self.shard = range(rank * total // world_size, (rank + 1) * total // world_size)
        self.epoch_steps = -(-len(records) // total)
        self.first_step = 0

    def get_batch(self, step: int) -> list[SampleIndex]:
        """Return the batch of `step` over all ranks."""
        window, offset = divmod(step, WINDOW_STEPS)
        positions = range(window * WINDOW_STEPS * self.total, (window + 1) * WINDOW_STEPS * self.total)
        count = len(self.is_portrait)
        records = np.array([_shuffle_epoch(self.seed, p // count, count)[p % count] for p in positions])
        batches = records[np.argsort(self.is_portrait[records], stable=True)].reshape(WINDOW_STEPS, -1)
        indices = batches[np.random.default_rng([self.seed, 1, window]).permutation(WINDOW_STEPS)[offset]]
        seeds = np.random.SeedSequence([self.seed, 2, step]).generate_state(self.total)
        return [SampleIndex(int(record), int(seed)) for record, seed in zip(indices, seeds, strict=True)]

    def get_rank_indices(self, step: int) -> list[SampleIndex]:
        """Return this rank's shard of `step`. It is never empty, because all ranks must run the step."""
        return self.get_batch(step)[self.shard.start : max(self.shard.stop, self.shard.start + 1)]

    def __iter__(self) -> Iterator[list[SampleIndex]]:
        return map(self.get_rank_indices, range(self.first_step, self.steps))

    def __len__(self) -> int:
        return self.steps  # Hooks compare it with the step, also after resuming.


@lru_cache(maxsize=64)
def _shuffle_epoch(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
