"""Finding and reading the text files that list a benchmark's images."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path, PureWindowsPath

from mmfsod.errors import UserError


def read_stems(path: Path) -> list[str]:
    """Return the distinct file stems in an image list, in order. Its directories are not local paths."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return list(dict.fromkeys(PureWindowsPath(line.strip()).stem for line in lines if line.strip()))


def find_shot_list(k: int, directory: Path | None, official: Sequence[Path], names: Sequence[str]) -> Path:
    """Find the shot list of one class.

    Args:
        k: The number of shots.
        directory: The directory to search, or None to search `official`.
        official: The possible directories of the official lists.
        names: The possible file names, in order of preference.
    """
    directories = [directory] if directory else official
    for parent in directories:
        for subdirectory, name in product(("", f"benchmark_{k}shot"), names):
            if (path := parent / subdirectory / name).is_file():
                return path
    raise UserError(
        f"No shot list {names[0]} in {' or '.join(map(str, directories))}. Fetch the official lists with "
        "`mmfsod prepare`, pass their directory as --lists, or sample shots with --seed."
    )
