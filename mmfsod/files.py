"""Atomic file writes, JSON I/O and checksums."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmfsod.errors import UserError

PARTIAL_PREFIX, STAGING_PREFIX = ".partial-", ".staging-"


class WriteError(UserError, OSError):
    """An `OSError` during a write, with a message that names the destination."""


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` of the block to a `WriteError` that names `path`, without its staging directory.

    An error that names an unrelated file, such as an input that the block reads, is raised unchanged.
    """
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        failed_path = Path(os.fsdecode(error.filename2 or error.filename or path))
        is_temporary = any(part.startswith((PARTIAL_PREFIX, STAGING_PREFIX)) for part in failed_path.parts)
        if not (is_temporary or path.is_relative_to(failed_path)):
            raise
        destination = Path(*(part for part in path.parts if not part.startswith(STAGING_PREFIX)))
        write_error = WriteError(f"Failed to write {destination}: {error.strerror or error}.")
        write_error.errno = error.errno
        raise write_error from error


@contextmanager
def atomic_path(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has ended without an error.

    Args:
        path: The destination. Its directory is created if necessary.
        durable: Whether to fsync before the rename, so that the file also survives a power failure.
    """
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{path.suffix}")
        try:
            yield partial
            if durable:
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Write `value` atomically as JSON."""
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Return the file's JSON content, or raise `UserError` if it is invalid."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). It may be truncated; restore it.") from error


def compute_file_checksum(path: Path) -> str:
    """Return the file's SHA-256 as a hex string."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
