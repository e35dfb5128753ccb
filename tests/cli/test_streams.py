import io
import os
import subprocess
import sys

import pytest

from mmfsod.cli import main, recipes


@pytest.mark.parametrize("arguments", [["recipes", "--all"], ["--help"]])
def test_main_closed_stdout_pipe_exits_silently(arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        command = [sys.executable, "-m", "mmfsod", *arguments]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


def test_main_broken_pipe_outside_stdout_is_an_error(command, monkeypatch):
    def raise_broken_pipe(args):
        raise BrokenPipeError("worker pipe")

    monkeypatch.setattr(recipes, "run", raise_broken_pipe)
    assert "worker pipe" in command.get_error_message("recipes")


def test_main_unencodable_output_is_escaped(monkeypatch):
    buffer = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer, encoding="cp1252"))
    monkeypatch.setattr(recipes, "run", lambda args: print("螺絲 é", end=""))
    assert main(["recipes"]) == 0
    assert buffer.getvalue() == b"\\u87ba\\u7d72 \xe9"
