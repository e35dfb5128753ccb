"""Writing a set of outputs under their directory's lock, so that all of them appear or none does."""

import errno
import logging
import shutil
import threading
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mmfsod import ownership
from mmfsod.errors import UserError
from mmfsod.files import STAGING_PREFIX, compute_file_checksum, wrap_write_errors, write_text

LOCK_FILE = ".mmfsod.lock"
# A staging directory gets this prefix once it is complete. The next lock holder finishes the move.
COMMITTED_PREFIX = f"{STAGING_PREFIX}committed-"
# Readers take these files to mean that the rest of their set is present, so they are moved last.
COMPLETION_FILES = ("metrics.json", "report.html", "predictions.json")
_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)

logger = logging.getLogger(__name__)
_held_locks: set[tuple[int, Path]] = set()


@contextmanager
def acquire_lock(path: Path, busy_message: str | None) -> Iterator[bool]:
    """Hold the lock file `path`. The lock is reentrant in a thread, and a kill releases it.

    On a file system without locks, the block runs unlocked after a warning: a marker file would outlive a
    killed cluster job and block its restart. A directory that was created here and stays empty is removed.

    Args:
        path: The lock file, which exists only while it is held.
        busy_message: The `UserError` to raise if another run holds the lock, or None to wait for it.

    Yields:
        Whether this call acquired the lock: False if it is nested, or if locks are unsupported.
    """
    directory, key = path.parent, (threading.get_ident(), path.resolve())
    if key in _held_locks:
        yield False
        return
    with ExitStack() as stack:
        if not directory.exists():
            stack.callback(_remove_if_empty, directory)
        with wrap_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path, blocking=busy_message is None, fallback_to_soft=False)
        try:
            stack.enter_context(lock)
        except Timeout as error:
            raise UserError(busy_message) from error
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise UserError(f"Failed to write to {directory}: {error.strerror}.") from error
            logger.warning("Warning: %s does not support file locks. Start only one run in it.", directory)
        stack.callback(_remove_lock_file, path)
        _held_locks.add(key)
        stack.callback(_held_locks.remove, key)
        yield lock.is_locked


@contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """Create `directory`, hold the lock on its outputs, and recover what a killed run left in it.

    Args:
        directory: The output directory.
        wait: Whether to wait for another holder instead of raising `UserError`.
    """
    busy_message = f"Another run is writing to {directory}. Wait for it, stop it, or use another directory."
    with acquire_lock(directory / LOCK_FILE, None if wait else busy_message) as is_acquired:
        if is_acquired:
            _recover_staging_directories(directory)
        yield


@contextmanager
def stage_outputs(directory: Path, names: Collection[str] = ()) -> Iterator[Path]:
    """Lock `directory` and yield an empty staging directory, whose content moves there after the block.

    If the block raises, `directory` is unchanged. No file of the user's is replaced, and the checksums of
    the new files are recorded.

    Args:
        directory: The output directory.
        names: Relative paths of outputs to validate before the block, so that a conflict costs no work.
            All staged files are validated after it.
    """
    with lock_directory(directory):
        ownership.validate_replaceable(directory, names)
        staging_directory = directory / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
        try:
            with wrap_write_errors(directory):
                staging_directory.mkdir()
            yield staging_directory
            staged_names = _list_outputs(staging_directory)
            ownership.validate_replaceable(directory, staged_names)
            _stage_manifests(staging_directory, directory, staged_names)
            committed_directory = directory / f"{COMMITTED_PREFIX}{uuid.uuid4().hex}"
            staging_directory.rename(committed_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        _move_outputs(committed_directory, directory)


def record_checksum(path: Path) -> None:
    """Add a file that was written in place, such as a finished log, to its directory's manifest."""
    with lock_directory(path.parent, wait=True):
        checksums = ownership.read_manifest(path.parent) | {path.name: compute_file_checksum(path)}
        write_text(path.with_name(ownership.MANIFEST_FILE), ownership.format_manifest(checksums))


def _list_outputs(staging_directory: Path) -> list[str]:
    """Return the relative paths of all files but the manifests. A label export counts as one output."""
    names = []
    for entry in staging_directory.iterdir():
        is_single_output = entry.name in ownership.LABEL_EXPORT_NAMES or entry.is_file()
        paths = [entry] if is_single_output else filter(Path.is_file, entry.rglob("*"))
        names += [str(path.relative_to(staging_directory)) for path in paths]
    return sorted(name for name in names if Path(name).name != ownership.MANIFEST_FILE)


def _stage_manifests(staging_directory: Path, directory: Path, names: Collection[str]) -> None:
    new_entries: dict[Path, dict[str, str]] = defaultdict(dict)
    for name in map(Path, names):
        path = staging_directory / name
        if not ownership.is_drawing(path):  # Drawings carry their own mark, and are never read back.
            entry = ownership.LABEL_EXPORT_ENTRY if path.is_dir() else compute_file_checksum(path)
            new_entries[name.parent][name.name] = entry
    for parent, entries in new_entries.items():
        target = directory / parent
        recorded = ownership.read_manifest(target)
        exports = (name for name in ownership.LABEL_EXPORT_NAMES if ownership.is_label_export(target / name))
        recorded |= dict.fromkeys(exports, ownership.LABEL_EXPORT_ENTRY)
        existing = {name: entry for name, entry in recorded.items() if (target / name).exists()}
        manifest = ownership.format_manifest(existing | entries)
        write_text(staging_directory / parent / ownership.MANIFEST_FILE, manifest)


def _move_outputs(committed_directory: Path, directory: Path) -> None:
    names = _list_outputs(committed_directory)
    completion_name = next((name for name in COMPLETION_FILES if name in names), None)
    if completion_name:
        (directory / completion_name).unlink(missing_ok=True)
    names.sort(key=lambda name: name == completion_name)
    manifests = committed_directory.rglob(ownership.MANIFEST_FILE)
    for name in [*names, *(str(path.relative_to(committed_directory)) for path in manifests)]:
        with wrap_write_errors(directory / name):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            _remove_if_empty(directory / name)
            shutil.move(committed_directory / name, directory / name)  # A subdirectory may be another mount.
    shutil.rmtree(committed_directory)


def _recover_staging_directories(directory: Path) -> None:
    """Finish the committed output of a killed run, and delete its incomplete output."""
    for staging_directory in directory.glob(f"{STAGING_PREFIX}*{'[0-9a-f]' * 32}"):
        if staging_directory.name.startswith(COMMITTED_PREFIX):
            ownership.validate_replaceable(directory, _list_outputs(staging_directory))
            _move_outputs(staging_directory, directory)
        else:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _remove_lock_file(path: Path) -> None:
    """Called while the lock is held. `FileLock` retries if it has locked a deleted file."""
    with suppress(OSError):  # Windows cannot delete an open file.
        path.unlink()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
