"""Time several variants in interleaved rounds, so that changes in system load affect them equally.

Each variant runs in a separate process, which isolates allocator settings, caches and peak memory.
"""

import io
import multiprocessing
import resource
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stdout
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from mmengine.hooks import Hook

from mmfsod.errors import UserError

PRELOADED_MODULES = ["mmfsod.api", "mmdet.apis"]


class Timing(NamedTuple):
    seconds: list[float]  # Per unit of work, for each round.
    peak_mb: float
    result: Any


class Timer:
    """Times one variant's iterations in its subprocess. The first iteration is a warm-up and is discarded."""

    def __init__(self, pipe: Connection, rounds: int) -> None:
        self.pipe, self.iteration_count = pipe, 1 + rounds
        self.seconds: list[float] = []

    def start(self) -> None:
        """Block until the parent process schedules this variant, then start timing."""
        self.pipe.send(None)
        self.pipe.recv()
        self.start_time = time.perf_counter()

    def stop(self, units: float) -> None:
        """Record the time since `start`, divided by the number of work `units`."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append((time.perf_counter() - self.start_time) / units)

    def repeat(
        self, function: Callable[[], Any], units: float, warm_up: Callable[[], Any] | None = None
    ) -> Any:
        """Time `work` in every round (or `warm_up` in the first) and return its last result."""
        for iteration in range(self.iteration_count):
            self.start()
            result = warm_up() if warm_up and not iteration else function()
            self.stop(units)
        return result


Variant = Callable[[Timer], Any]


def time_variants(variants: Mapping[str, Variant], rounds: int) -> dict[str, Timing]:
    """Run each variant for one warm-up and `rounds` timed rounds.

    Returns:
        The timing of each variant, by name.

    Raises:
        UserError: A variant's process exited early.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    pipes, processes, timings = {}, {}, {}
    with ExitStack() as stack:
        for name, variant in variants.items():
            pipes[name], child_pipe = context.Pipe()
            processes[name] = context.Process(target=_run_variant, args=(variant, child_pipe, rounds))
            processes[name].start()
            stack.callback(processes[name].terminate)
            child_pipe.close()
        for name, pipe in pipes.items():
            _receive_message(name, pipe)
        for iteration in range(1 + rounds):
            for name, pipe in pipes.items():
                pipe.send(None)
                timings[name] = _receive_message(name, pipe)
                if iteration == rounds:
                    processes[name].join()
    return timings


def _receive_message(name: str, pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError as error:
        raise UserError(f"Variant {name!r} failed as shown above, or ran out of memory.") from error


def _run_variant(variant: Variant, pipe: Connection, rounds: int) -> None:
    multiprocessing.set_start_method(None, force=True)  # Restore the default for data loader workers.
    timer = Timer(pipe, rounds)
    with redirect_stdout(io.StringIO()):  # pycocotools prints progress; stdout is for tables.
        result = variant(timer)
    on_gpu = torch.cuda.is_initialized()
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF)[2] * 1024
    pipe.send(Timing(timer.seconds[1:], peak / 1e6, result))


class TimerHook(Hook):
    """Times groups of `steps` training steps, including data loading, the optimizer and the other hooks."""

    priority = "LOWEST"

    def __init__(self, timer: Timer, steps: int) -> None:
        self.timer, self.steps, self.total_steps = timer, steps, timer.iteration_count * steps

    def before_train(self, runner: Any) -> None:
        self.timer.start()

    def after_train_iter(self, runner: Any, batch_idx: int, **unused: Any) -> None:
        if (batch_idx + 1) % self.steps == 0:
            self.timer.stop(self.steps)
            if batch_idx + 1 < self.total_steps:
                self.timer.start()
