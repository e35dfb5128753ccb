"""Installation of VOC or COCO in a data root, from the publishers or from a local copy.

`<root>/<archive>.part` exists from the start of a download to the end of its extraction. While it exists, the
archive counts as missing, so the next run completes an interrupted one.
"""

import hashlib
from functools import partial
from pathlib import Path

from mmfsod.data.prepare.archives import Archive, DatasetSource
from mmfsod.data.prepare.download import download_file
from mmfsod.data.prepare.extraction import BadArchiveError, extract_directory
from mmfsod.errors import UserError

MD5 = partial(hashlib.md5, usedforsecurity=False)


def list_missing_archives(source: DatasetSource, root: Path) -> list[Archive]:
    """Return the archives of `source` that are not completely extracted under `root`."""
    return [
        archive
        for archive in source.archives
        if _get_partial_path(archive, root).exists()
        or not any(all((root / path).exists() for path in layout) for layout in archive.layouts)
    ]


def fetch_dataset(source: DatasetSource, root: Path) -> None:
    """Download and extract the archives of `source` that are missing under the data root `root`."""
    root.mkdir(parents=True, exist_ok=True)
    for archive in list_missing_archives(source, root):
        archive_path = _get_partial_path(archive, root)
        download_file(archive.url, archive_path)
        try:
            _install_archive(archive, archive_path, root)
        except BadArchiveError as error:
            archive_path.write_bytes(b"")
            raise UserError(f"Invalid archive {archive.url}: {error}. Rerun to download it again.") from error


def import_dataset(source: DatasetSource, root: Path, directory: Path) -> None:
    """Install a local copy of a data set, without downloading.

    Args:
        source: The data set.
        root: The data root.
        directory: The copy. Its data directories are linked into `root`, and its archives are extracted.
    """
    paths = _find_link_targets(source, directory.absolute())
    if not (paths or any((directory / archive.file_name).is_file() for archive in source.archives)):
        raise UserError(
            f"{directory} holds no {source.directory_name} directory, no {source.child_paths[0]}, "
            f"and no archive such as {source.archives[0].file_name}. Check --from."
        )
    links = {root / name: path for name, path in paths.items() if (root / name).resolve() != path.resolve()}
    if conflicts := [link for link in links if link.exists() or link.is_symlink()]:
        raise UserError(f"{conflicts[0]} exists already. Move it, or choose another --data-root.")
    root.mkdir(parents=True, exist_ok=True)
    for link, path in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve(), target_is_directory=path.is_dir())
    for archive in list_missing_archives(source, root):
        if (path := directory / archive.file_name).is_file():
            try:
                _install_archive(archive, path, root)
            except BadArchiveError as error:
                raise UserError(f"Invalid archive {path}: {error}. Download it again.") from error


def _find_link_targets(source: DatasetSource, directory: Path) -> dict[str, Path]:
    """Return the paths to link, by their path relative to the data root.

    `directory` is a data root, the data set's directory, or one of its subdirectories.
    """
    name = source.directory_name
    has_children = any((directory / child).exists() for child in source.child_paths)
    if directory.name in source.child_paths and directory.is_dir() and not has_children:
        return {f"{name}/{directory.name}": directory}
    parent = directory / name if (directory / name).is_dir() else directory
    copy_root = directory.parent if parent == directory and directory.name == name else directory
    paths = {f"{name}/{child}": parent / child for child in source.child_paths}
    paths |= {sibling: copy_root / sibling for sibling in source.sibling_paths}
    return {link: path for link, path in paths.items() if path.exists()}


def _install_archive(archive: Archive, archive_path: Path, root: Path) -> None:
    with archive_path.open("rb") as file:
        if archive.md5 and hashlib.file_digest(file, MD5).hexdigest() != archive.md5:
            raise BadArchiveError(f"its MD5 checksum is not {archive.md5}")
    partial_path = _get_partial_path(archive, root)
    partial_path.touch()
    extract_directory(archive_path, archive.file_name.endswith(".zip"), root / archive.target)
    partial_path.unlink()


def _get_partial_path(archive: Archive, root: Path) -> Path:
    return root / f"{archive.file_name}.part"
