"""The threads that decode images and run the model, so that the event loop stays responsive."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from starlette.requests import ClientDisconnect, Request

from mmfsod.inference.prefetch import THREAD_COUNT


class WorkerPool:
    """Runs `THREAD_COUNT` jobs at a time and divides torch's threads between them, as `predict` does."""

    def __init__(self) -> None:
        threads_per_worker = math.ceil(torch.get_num_threads() / THREAD_COUNT)
        self.executor = ThreadPoolExecutor(
            THREAD_COUNT, initializer=torch.set_num_threads, initargs=(threads_per_worker,)
        )
        self.idle_workers = asyncio.Semaphore(THREAD_COUNT)

    async def run_job[Result](self, request: Request, job: Callable[[], Result]) -> Result:
        """Wait for an idle worker and run `job`, unless the client has disconnected in the meantime.

        Args:
            request: The request that the job belongs to. Its body must have been read.
            job: A blocking function.

        Returns:
            The result of `job`.
        """
        async with self.idle_workers:
            if await request.is_disconnected():
                raise ClientDisconnect
            return await asyncio.wrap_future(self.executor.submit(job))
