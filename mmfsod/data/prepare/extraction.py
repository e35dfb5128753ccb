"""Extraction of one directory from an untrusted tar or zip archive."""

import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory

from tqdm import tqdm

from mmfsod.files import atomic_path

MAX_EXPANSION = 100  # Images do not compress, and labels compress about fivefold.


class BadArchiveError(Exception):
    """The archive is damaged, unsafe, or not the expected file."""


def extract_directory(archive_path: Path, is_zip: bool, target: Path) -> None:
    """Extract the directory named `target.name`, at any depth of the archive, into `target`.

    Each file is written atomically. No link is created, and no existing file is replaced.

    Raises:
        BadArchiveError: If the archive is damaged or, before anything is written, if it is unsafe.
    """
    try:
        with zipfile.ZipFile(archive_path) if is_zip else tarfile.open(archive_path) as archive:
            members = archive if isinstance(archive, tarfile.TarFile) else map(_to_tar_info, archive.filelist)
            selected = _select_members(members, target.name, MAX_EXPANSION * archive_path.stat().st_size)
            for member, name in tqdm(selected, desc=f"extracting {target.name}", unit="file", disable=None):
                if (target / name).exists():
                    continue
                if isinstance(archive, tarfile.TarFile):
                    source = archive.extractfile(member)
                else:
                    source = archive.open(member.name)
                assert source is not None  # The selected members are regular files.
                with source, atomic_path(target / name, durable=False) as path, path.open("wb") as file:
                    shutil.copyfileobj(source, file)
    except tarfile.FilterError as error:
        raise BadArchiveError(f"{error.tarinfo.name!r} points outside its directory") from error
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise BadArchiveError(f"it is damaged: {str(error).splitlines()[0]}") from error


def _select_members(
    members: Iterable[tarfile.TarInfo], directory_name: str, max_bytes: int
) -> list[tuple[tarfile.TarInfo, str]]:
    """Validate all `members`, and return the files under `directory_name` with their paths relative to it."""
    selected, total_bytes = [], 0
    # The filter resolves links in its destination, and the real one may hold links that the user made.
    with TemporaryDirectory() as destination:
        for member in (member for member in members if not member.isdir()):
            total_bytes += member.size
            if total_bytes > max_bytes:
                raise BadArchiveError(f"it would expand to over {MAX_EXPANSION} times its size")
            path = PureWindowsPath(member.name)  # Splits at both kinds of slash.
            if path.anchor or ":" in member.name:  # The filter would strip the anchor and accept the name.
                raise tarfile.AbsolutePathError(member)
            is_selected = directory_name in path.parts[:-1]
            name = "/".join(path.parts[path.parts.index(directory_name) + 1 if is_selected else 0 :])
            tarfile.tar_filter(member.replace(name=name, deep=False), destination)
            if is_selected:
                if not member.isfile():
                    raise BadArchiveError(f"{member.name!r} is a link or a device")
                selected.append((member, os.path.normpath(name)))
    if not selected:
        raise BadArchiveError(f"it has no {directory_name}/")
    return selected


def _to_tar_info(zip_member: zipfile.ZipInfo) -> tarfile.TarInfo:
    """Convert a zip member, so that tarfile's extraction filter validates both formats."""
    member = tarfile.TarInfo(zip_member.filename)
    file_type = tarfile.SYMTYPE if stat.S_ISLNK(zip_member.external_attr >> 16) else tarfile.REGTYPE
    member.size, member.type = zip_member.file_size, tarfile.DIRTYPE if zip_member.is_dir() else file_type
    return member
