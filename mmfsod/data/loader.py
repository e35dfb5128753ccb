"""Data loaders whose worker count fits the machine."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from mmfsod.compat import worker_processes
from mmfsod.errors import UserError

MAX_WORKERS = 4


class _ErrorCapturingDataset(Dataset[Any]):
    """Returns a `UserError` as the item, because torch adds a traceback to a worker's error message."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.metainfo = getattr(dataset, "metainfo", {})  # For mmengine's hooks.

    def __getitem__(self, index: Any) -> Any:
        try:
            return self.dataset[index]
        except UserError as error:
            return error


class _ErrorRaisingDataLoader(DataLoader[Any]):
    def __iter__(self) -> Iterator[list[Any]]:  # type: ignore[override]
        with worker_processes.skip_main_module_in_workers():
            batches = super().__iter__()
        for batch in batches:
            for item in batch:
                if isinstance(item, UserError):
                    raise item
            yield batch


def build_dataloader(
    dataset: Any, batches: Iterable[list[Any]], workers: int | None = None
) -> DataLoader[Any]:
    """Build a data loader that yields each batch as a list of items.

    Args:
        dataset: Any object that supports indexing.
        batches: The indices of each batch.
        workers: The number of worker processes. The default is up to `MAX_WORKERS` with a GPU and 0
            without, because workers would compete with the model for cores.
    """
    if workers is None:
        # torchrun's ranks share the allowed cores; Slurm allocates cores per task.
        spare_cores = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
        workers = min(MAX_WORKERS, max(spare_cores, 0)) if torch.cuda.is_available() else 0
    # A separate generator, because creating an iterator would otherwise advance the global one.
    return _ErrorRaisingDataLoader(
        _ErrorCapturingDataset(dataset),
        batch_sampler=batches,
        collate_fn=list,
        num_workers=workers,
        multiprocessing_context=worker_processes.START_METHOD if workers else None,
        generator=torch.Generator(),
    )
