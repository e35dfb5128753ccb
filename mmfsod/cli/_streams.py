"""Standard streams whose encoding or closed pipe cannot fail a command."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO


class PipeSafeStream:
    """Discards output after the reader of `stream` has closed the pipe, as `head` does.

    The command then completes its files and returns its own exit status. A broken pipe elsewhere, such as
    to a loader worker, is still an error.
    """

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self._discard_on_broken_pipe():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discard_on_broken_pipe():
            self.stream.flush()

    @contextmanager
    def _discard_on_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self.stream.fileno())


@contextmanager
def guard_standard_streams() -> Iterator[None]:
    """Within the block, characters that stdout cannot encode are escaped, and closed pipes are ignored."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A stream is None if its file descriptor was closed at startup.
    stdout, stderr = (PipeSafeStream(stream or io.StringIO()) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()
