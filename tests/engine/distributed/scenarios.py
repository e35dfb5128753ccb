"""Runs commands on several ranks in a copy of the tiny project. The tests read what it leaves behind.

It is a process of its own, so that its forks inherit neither a GPU nor the threads of earlier tests.
"""

import json
import os
import shutil
from pathlib import Path

import kill_test

kill_test.preload_modules()

BASE = ["train", "watched.py", "--cfg-options"]
TUNE = ["train", "tiny.py", "--base", "base"]
SGD = "optim_wrapper.optimizer={'type':'SGD','lr':0.02,'momentum':0.9}"
outcomes = {}


def run(name, arguments, ranks, directories=None):
    """`ranks` holds each process's environment variables."""
    processes = [
        kill_test.start_process([*arguments, "--work-dir", directory], variables, Path(f"{name}.{rank}.log"))
        for rank, (variables, directory) in enumerate(
            zip(ranks, directories or [name] * len(ranks), strict=True)
        )
    ]
    outcomes[name] = kill_test.wait_for_exit(processes)


for ranks in (1, 2):
    for total in (1, 3, 4):
        options = [SGD, f"batch.total={total}", f"batch.per_device={2 if total == 4 else 1}"]
        run(f"batch{total}_ranks{ranks}", [*BASE, *options], kill_test.make_rank_environments(ranks))
for ranks in (1, 2):
    options = [
        SGD,
        "batch.per_device=1",
        "val_interval=4",
        "custom_hooks=[{'type':'EMAHook','momentum':0.3}]",
    ]
    for steps in (6, 8):
        arguments = [*BASE, *options, f"schedule.steps={steps}", "--resume"]
        run(f"validated_ranks{ranks}", arguments, kill_test.make_rank_environments(ranks))
run("test_ranks1", ["test", "tiny.py", "tuned"], kill_test.make_rank_environments(1))
run("test_ranks6", ["test", "tiny.py", "tuned"], kill_test.make_rank_environments(6))

Path("scontrol").write_text(
    '#!/bin/sh\n[ "$*" = "show hostnames node[1-2]" ] && echo 127.0.0.1 && echo node2\n'
)
Path("scontrol").chmod(0o755)
job = dict(SLURM_NTASKS="2", SLURM_LOCALID="0", SLURM_NODELIST="node[1-2]", PORT=kill_test.find_free_port())
job["PATH"] = f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"
run("slurm", [*BASE, "log_every=1", "--launcher", "slurm"], [job | {"SLURM_PROCID": rank} for rank in "01"])

resumable = [*BASE, "batch.total=3", "--resume"]
run(
    "one_rank_fails",
    resumable,
    [rank | {"FAILING_RANK": "1"} for rank in kill_test.make_rank_environments(3)],
)
shutil.copytree("one_rank_fails", "resumed")
for name in ("resumed", "whole"):
    run(name, resumable, kill_test.make_rank_environments(3))
shutil.copytree("tuned", "finished")
run("unshared", [*TUNE, "--resume"], kill_test.make_rank_environments(2), ["finished", "empty"])

benchmark = ["benchmark", "proto.py", "--shots", "1", "--seeds", "0", "--out", "{out}"]
outcomes["kills"] = kill_test.run_kill_test([*TUNE, "--resume", "--work-dir", "{out}"], Path("kills"), 4)
outcomes["kills of one rank"] = kill_test.run_kill_test(benchmark, Path("rank_kills"), 3, ranks=2)
Path("outcomes.json").write_text(json.dumps(outcomes))
