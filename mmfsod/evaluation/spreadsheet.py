"""CSV output that a spreadsheet reads as data, never as formulas."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mmfsod.files import atomic_path


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


@contextmanager
def open_counts_writer(
    path: Path, classes: Sequence[str], file_names: Iterable[str]
) -> Iterator[Callable[[str, Sequence[int]], None]]:
    """Yield a function that appends one image's name and its count of each of `classes` to a CSV file.

    If `classes` or `file_names` are not ASCII, the file has the byte order mark that Excel needs for UTF-8.
    """
    encoding = "utf-8" if all(name.isascii() for name in (*classes, *file_names)) else "utf-8-sig"
    with (
        atomic_path(path) as temporary_path,
        temporary_path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["file_name", *map(escape_formula, classes)])
        yield lambda name, counts: writer.writerow([escape_formula(name), *counts])
