"""Kill an mmfsod command repeatedly, and check that its outputs equal those of an uninterrupted run.

    python tools/kill_test.py --out work_dirs/kills -- train CONFIG --resume --work-dir {out}

The command must resume automatically and write under {out}. It runs on the CPU, which is deterministic.
Kills alternate between a random time and a time within 0.5 ms of opening an output file.
"""

import argparse
import importlib
import json
import multiprocessing.connection
import os
import random
import shutil
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from mmfsod.cli import main as run_cli
from mmfsod.files import PARTIAL_PREFIX, STAGING_PREFIX, compute_file_checksum

COMPARED_FILES = ("model.safetensors", "log.jsonl", "predictions.json", "metrics.json", "results.json")
KILL_SUFFIXES = (".pt", ".jsonl", ".pt", ".json", ".safetensors")
# A rank that is still running this long after a peer has exited counts as hung.
TIMEOUT_SECONDS = 120


def preload_modules() -> None:
    """Import mmfsod before forking, so that the attempts do not repeat the imports."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    importlib.import_module("mmfsod.workflows.benchmark")


def find_free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def make_rank_environments(ranks: int) -> list[dict[str, str]]:
    """Return the environment variables that torchrun would set for each rank."""
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    return [{**shared, "RANK": str(rank)} for rank in range(ranks)] if ranks > 1 else [{}]


def start_process(
    argv: Sequence[str], variables: Mapping[str, str], log: Path, kill_suffix: str = "", barrier: Any = None
) -> BaseProcess:
    """Run an mmfsod command in a forked process.

    Args:
        argv: The command's arguments.
        variables: Additional environment variables.
        log: The file that stdout and stderr are appended to.
        kill_suffix: If set, the process is killed just after it opens an output file with this suffix.
        barrier: If set, the process waits at this barrier after joining the process group.
    """
    kill_delay = random.uniform(0, 0.0005)

    def kill_on_open(event: str, arguments: tuple[Any, ...]) -> None:
        path = str(arguments[0]) if event == "open" else ""
        if PARTIAL_PREFIX in path and path.endswith(kill_suffix):
            threading.Timer(kill_delay, os.kill, [os.getpid(), signal.SIGKILL]).start()

    def run_command() -> None:
        os.environ.update(variables)
        with log.open("a") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        if barrier:
            importlib.import_module("mmfsod.compat.distributed").join_process_group("pytorch")
            barrier.wait()
        if kill_suffix:
            sys.addaudithook(kill_on_open)
        sys.exit(run_cli(argv))

    process = multiprocessing.get_context("fork").Process(target=run_command)
    process.start()
    return process


def wait_for_exit(processes: Sequence[BaseProcess]) -> list[int | None]:
    """Wait for all `processes` and return their exit codes."""
    multiprocessing.connection.wait([process.sentinel for process in processes])
    for process in processes:
        process.join(TIMEOUT_SECONDS)
    if hung := [process for process in processes if process.is_alive()]:
        for process in hung:
            process.kill()
        raise SystemExit("A rank hung after its peer had exited.")
    return [process.exitcode for process in processes]


def run_attempt(
    command: Sequence[str], out: Path, ranks: int, kill_after: float | None = None, kill_suffix: str = ""
) -> bool:
    """Run `command` once and return whether it was killed. After one rank is killed, the others must exit."""
    argv, log = [argument.replace("{out}", str(out / "run")) for argument in command], out.with_suffix(".log")
    cache = {"MMFSOD_CACHE": str(out / "cache")}
    # Before the rendezvous, ranks cannot distinguish a dead peer from a slow one, so kill only after it.
    barrier = multiprocessing.get_context("fork").Barrier(ranks + 1)
    processes = [
        start_process(argv, variables | cache, log, kill_suffix, barrier)
        for variables in make_rank_environments(ranks)
    ]
    barrier.wait(TIMEOUT_SECONDS)
    if kill_after is not None:
        target = random.choice(processes)
        target.join(kill_after)
        target.kill()
    exit_codes = wait_for_exit(processes)
    if any(exit_codes) and -signal.SIGKILL not in exit_codes:
        raise SystemExit(f"The command failed without being killed. See {log}.")
    return any(exit_codes)


def compute_checksums(out: Path) -> dict[Path, str]:
    paths = [path for name in COMPARED_FILES for path in out.rglob(name)]
    return {path.relative_to(out): compute_file_checksum(path) for path in paths}


def list_temporary_files(out: Path) -> set[Path]:
    return {path for prefix in (PARTIAL_PREFIX, STAGING_PREFIX) for path in out.rglob(f"{prefix}*")}


def run_kill_test(command: Sequence[str], directory: Path, kills: int, ranks: int = 1) -> dict[str, int]:
    """Kill and resume `command` until it has been killed `kills` times, and return the event counts.

    Each run that finishes is compared with the reference, deleted, and restarted if kills remain.
    """
    directory.mkdir(parents=True)
    reference, out, start_time = directory / "uninterrupted", directory / "killed", time.monotonic()
    run_attempt(command, reference, ranks)
    duration, expected = time.monotonic() - start_time, compute_checksums(reference)
    if not expected:
        raise SystemExit("The command wrote no result file under {out}.")

    counts: Counter[str] = Counter()
    while counts["kills"] < kills or out.exists():
        partial_files = list_temporary_files(out)
        if counts["kills"] == kills:
            killed = run_attempt(command, out, ranks)
        elif counts["attempts"] % 2:
            suffix = KILL_SUFFIXES[counts["attempts"] // 2 % len(KILL_SUFFIXES)]
            killed = run_attempt(command, out, ranks, kill_suffix=suffix)
        else:
            killed = run_attempt(command, out, ranks, kill_after=random.uniform(0, duration / 2))
        counts["attempts"] += 1
        counts["kills"] += killed
        counts["kills during a write"] += bool(list_temporary_files(out) - partial_files)
        if not killed:
            if mismatches := compute_checksums(out).items() ^ expected.items():
                raise SystemExit(f"{out / min(mismatches)[0]} differs from that of the uninterrupted run.")
            counts["finished runs, all identical"] += 1
            shutil.rmtree(out)
    resumed = out.with_suffix(".log").read_text().count("resumed at step")
    return {**counts, "resumed from a checkpoint": resumed, "files compared": len(expected)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", nargs="+", help="mmfsod's arguments, after --")
    parser.add_argument("--out", type=Path, required=True, help="a directory that does not exist yet")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    args = parser.parse_args()
    if args.out.exists() or args.kills < 1:
        parser.error("--out must not exist, and --kills must be at least 1")
    preload_modules()
    print(json.dumps(run_kill_test(args.command, args.out, args.kills, args.ranks), indent=1))


if __name__ == "__main__":
    main()
