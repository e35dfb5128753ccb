"""Order-preserving threaded maps with bounded queues."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

THREAD_COUNT = 2


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], initializer: Callable[[], None] | None = None
) -> Iterator[Result]:
    """Map `function` over `items` in threads, up to `THREAD_COUNT` items ahead of the consumer."""
    with ThreadPoolExecutor(THREAD_COUNT, initializer=initializer) as pool:
        yield from pool.map(function, items, buffersize=THREAD_COUNT)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Result]:
    """Map a `function` that runs a model on `device` over `items`.

    On a CPU, `THREAD_COUNT` items run concurrently and split the intra-op threads, because the heads' small
    operations are single-threaded and would leave the other cores idle.
    """
    thread_count = torch.get_num_threads()
    if device.type != "cpu" or thread_count < THREAD_COUNT:
        yield from map(function, items)
        return
    initializer = partial(torch.set_num_threads, -(-thread_count // THREAD_COUNT))
    try:
        yield from prefetch_map(function, items, initializer)
    finally:
        torch.set_num_threads(thread_count)  # New threads inherit the last value set.
