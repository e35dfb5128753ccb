"""Several processes on the loopback interface, on gloo."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from kill_test import find_free_port

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[2]
TOOLS = CHECKOUT / "tools"


def build_environment(**variables):
    path = os.pathsep.join(map(str, [HERE, TOOLS, CHECKOUT, *sys.path]))
    fixed = dict(PYTHON=sys.executable, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MASTER_", "SLURM_", "NNODES"))}
    return inherited | fixed | variables


@pytest.fixture(scope="module")
def directory(tiny_project, tmp_path_factory):
    directory = shutil.copytree(tiny_project, tmp_path_factory.mktemp("ranks") / "a project")
    watched = dict(custom_imports=dict(imports=["watcher"]), custom_hooks=[dict(type="Watcher")])
    tiny.write_config(directory / "watched.py", _base_="tiny_base.py", **watched)
    subprocess.run(
        [sys.executable, HERE / "scenarios.py"],
        cwd=directory,
        env=build_environment(),
        check=True,
        timeout=600,
    )
    return directory


@pytest.fixture(scope="module")
def outcomes(directory):
    return json.loads((directory / "outcomes.json").read_text())


def assert_two_ranks_agree(run):
    assert (run / "rank0.sha256").read_text() == (run / "rank1.sha256").read_text()


def assert_same_results(first, second):
    assert json.loads((first / "predictions.json").read_text())
    for name in ("predictions.json", "metrics.json"):
        assert (first / name).read_text() == (second / name).read_text()


@pytest.mark.parametrize("total", [1, 3, 4])
def test_train_two_ranks_equal_one_rank_with_accumulation(total, directory, outcomes):
    """Also where the batch does not divide evenly, or leaves a rank without an image."""
    one, two = directory / f"batch{total}_ranks1", directory / f"batch{total}_ranks2"
    assert outcomes[two.name] == [0, 0]
    assert_two_ranks_agree(two)
    tiny.assert_same_weights(one, two, tolerance=1e-5)
    for alone, together in zip(tiny.read_log_rows(one), tiny.read_log_rows(two), strict=True):
        assert together == pytest.approx(alone, rel=1e-4)


def test_train_two_ranks_validate_and_extend_like_one(directory, outcomes):
    one, two = directory / "validated_ranks1", directory / "validated_ranks2"
    assert outcomes[two.name] == [0, 0]
    for name in (".", "finished_6", "step_4", "step_8"):
        tiny.assert_same_weights(one / name, two / name, tolerance=1e-5)
    scores = [[row["val_AP50"] for row in tiny.read_log_rows(run) if "val_AP" in row] for run in (one, two)]
    assert len(scores[0]) == 3 and scores[1] == pytest.approx(scores[0], abs=0.5)


def test_train_two_ranks_only_rank_0_prints(directory):
    lines = (directory / "batch4_ranks2.0.log").read_text().splitlines()
    assert {line.split()[0] for line in lines} - {"[Gloo]"} == {"Training", "step", "Model:"}
    assert all("[Gloo]" in line for line in (directory / "batch4_ranks2.1.log").read_text().splitlines())


def test_test_command_more_ranks_than_images_equals_one_rank(directory, outcomes):
    assert outcomes["test_ranks6"] == [0] * 6
    assert_same_results(directory / "test_ranks1", directory / "test_ranks6")


def test_launcher_slurm_variables_form_process_group(directory, outcomes):
    assert outcomes["slurm"] == [0, 0]
    assert_two_ranks_agree(directory / "slurm")


def test_train_error_on_one_rank_ends_all_ranks(directory, outcomes):
    assert outcomes["one_rank_fails"] == [1, 1, 1]
    assert "mmfsod: error: this rank alone" in (directory / "one_rank_fails.1.log").read_text()
    files = {path.name for path in (directory / "one_rank_fails").iterdir()}
    assert "checkpoint.pt" in files and "model.safetensors" not in files


def test_resume_three_ranks_equals_uninterrupted(directory):
    assert "resumed at step 2" in (directory / "resumed.0.log").read_text()
    tiny.assert_same_weights(directory / "resumed", directory / "whole")


def test_train_unshared_run_directory_is_rejected(directory, outcomes):
    assert outcomes["unshared"] == [1, 1]
    assert "shared file system" in (directory / "unshared.0.log").read_text()


@pytest.mark.parametrize(("name", "kills", "files"), [("kills", 4, 2), ("kills of one rank", 3, 7)])
def test_resume_killed_runs_equal_uninterrupted(name, kills, files, outcomes):
    counts = outcomes[name]
    assert (counts["kills"], counts["files compared"]) == (kills, files)
    assert counts["finished runs, all identical"] >= 1


def test_dist_train_two_nodes_have_equal_weights(directory):
    arguments = [TOOLS / "dist_train.sh", "watched.py", "1", "--work-dir", "two nodes"]
    shared = dict(NNODES="2", MASTER_ADDR="127.0.0.1", PORT=find_free_port())
    nodes = [
        subprocess.Popen(["bash", *arguments], cwd=directory, env=build_environment(NODE_RANK=rank, **shared))
        for rank in "01"
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_two_ranks_agree(directory / "two nodes")
    tiny.assert_same_weights(directory / "two nodes", directory / "slurm")


def test_dist_test_two_ranks_equal_one_rank(directory):
    arguments = ["bash", TOOLS / "dist_test.sh", "tiny.py", "tuned", "2", "--out", "test_ranks2"]
    variables = build_environment(PORT=find_free_port())
    done = subprocess.run(
        arguments, cwd=directory, env=variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote metrics.json") == 1 and "Warning" not in done.stderr
    assert_same_results(directory / "test_ranks1", directory / "test_ranks2")


def launch_with_echo(tmp_path, script, *arguments, **variables):
    """The arguments that the script hands to Python or to srun."""
    echo = tmp_path / "srun"
    echo.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo.chmod(0o755)
    variables = build_environment(
        PYTHON=str(echo), PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}", **variables
    )
    return subprocess.check_output(
        ["bash", TOOLS / script, *arguments], env=variables, text=True
    ).splitlines()


def test_dist_benchmark_arguments_reach_torchrun(tmp_path):
    words = launch_with_echo(tmp_path, "dist_benchmark.sh", "a b.py", "4", "--shots", "1", PORT="1234")
    assert {"--nproc-per-node=4", "--master-port=1234"} <= set(words)
    assert words[words.index("mmfsod") + 1 :][:4] == ["benchmark", "a b.py", "--shots", "1"]


def test_slurm_train_arguments_reach_srun(tmp_path):
    arguments = "gpu", "job", "a b.py", "out", "--resume"
    words = launch_with_echo(tmp_path, "slurm_train.sh", *arguments, GPUS="16", SRUN_ARGS="--time=5 --mem=0")
    assert {"--partition=gpu", "--ntasks=16", "--gres=gpu:8", "--mem=0", "--kill-on-bad-exit=1"} <= set(words)
    assert words[-7:] == ["train", "a b.py", "--work-dir", "out", "--resume", "--launcher", "slurm"]


@pytest.mark.parametrize("script", ["dist_train.sh", "dist_test.sh", "dist_benchmark.sh", "slurm_train.sh"])
def test_launcher_missing_arguments_print_usage(script):
    done = subprocess.run(["bash", TOOLS / script, "config", "--resume"], capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("usage: ")
