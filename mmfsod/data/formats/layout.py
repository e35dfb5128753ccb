"""Parsing directory and file names, and traversing a data set's directories."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from mmfsod.data.images import IMAGE_SUFFIXES
from mmfsod.ownership import is_generated_file, is_label_export

# Normalized directory names, which a label file shares with its image; see `make_directory_key`.
DirectoryKey = tuple[str, ...]

IMAGE_DIRECTORY_NAME = re.compile(r"(jpe?g|png)?(images?|imgs?)|photos|pictures|frames|data")
LABEL_DIRECTORY_NAME = re.compile(r"labels?|annotations?|anns?|annots|xmls?|jsons?|imagesets|main")

_SUBSET_WORDS = (
    r"(?:mini)?(?:(?P<trainval>train[ _+-]?val(?:id|idation|no)?)|(?P<train>train(?:ing)?)"
    r"|(?P<test>test(?:ing|[ _-]?dev|[ _-]?[ab])?|h[eo]ld[ _-]?out)"
    r"|(?P<val>val(?:id|idate|idation|idating)?|eval(?:uation)?|dev))"
)
_SUBSET_NAME = re.compile(rf"(?:obj_)?{_SUBSET_WORDS}[ _-]?(?:\d*|set|data|images|labels|annotations)")
_SUBSET_IN_NAME = re.compile(rf"(?<![a-z]){_SUBSET_WORDS}(?:set|data)?(?![a-z])")


def normalize_name(name: str) -> str:
    """Return `name` in NFC and case-folded, for comparison."""
    return unicodedata.normalize("NFC", name).casefold()


def split_path(text: str) -> list[str]:
    """Return the components of a POSIX or Windows path, or of a Label Studio local-file URL (`?d=`)."""
    return [name for name in re.split(r"[\\/]|\?d=", text) if name not in ("", ".", "..")]


def is_image(name: str) -> bool:
    """Return whether the file name has a supported image suffix."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def get_image_stem(name: str) -> str:
    """Return the normalized `name` without its image suffix, if it has one."""
    return normalize_name(name.rpartition(".")[0] if is_image(name) else name)


def parse_subset_name(name: str) -> str | None:
    """Return train, val, trainval or test for a whole name such as `valid` or `train2017`, else None."""
    match = _SUBSET_NAME.fullmatch(normalize_name(name))
    return match.lastgroup if match else None


@lru_cache(maxsize=4096)
def infer_subset(name: str) -> str | None:
    """Return the last subset among the words of `name`, as in `instances_minival2014` or `petsTest`."""
    matches = list(_SUBSET_IN_NAME.finditer(normalize_name(re.sub("(?<=[a-z])(?=[A-Z])", "_", name))))
    return matches[-1].lastgroup if matches else None


def read_subset_field(fields: dict[str, Any]) -> str | None:
    """Return the subset that the "split" or "subset" field of an image's JSON entry names."""
    return infer_subset(str(fields.get("split") or fields.get("subset") or ""))


def find_innermost_subset(names: Iterable[str]) -> str | None:
    """Return the subset of the last of the directory `names` that denotes one."""
    return next(filter(None, map(parse_subset_name, reversed(list(names)))), None)


def find_directory_subset(directory: Path) -> str | None:
    """Return the subset that `directory` holds, as `val` and `val/labels` do."""
    return find_innermost_subset(make_directory_key(directory.parts[-2:])[-1:])


def find_file_subset(path: Path) -> str | None:
    """Return the subset that one of the two directories above the file `path` denotes."""
    return find_innermost_subset(path.parts[-3:-1])


def is_label_directory(directory: Path) -> bool:
    """Return whether `directory` has a generic name for labels, such as `Annotations`."""
    return bool(LABEL_DIRECTORY_NAME.fullmatch(normalize_name(directory.name)))


def split_stem(path: Path) -> list[str]:
    """Return the words of a file's stem: `instances_val2017.json` gives instances and val2017."""
    return re.split(r"[ ._-]", path.stem)


@lru_cache(maxsize=4096)
def make_directory_key(directories: tuple[str, ...]) -> DirectoryKey:
    """Normalize directory names and drop generic ones: valid/labels and val/images both give (val,)."""
    names = (name for name in map(normalize_name, directories) if not IMAGE_DIRECTORY_NAME.fullmatch(name))
    return tuple(parse_subset_name(n) or n for n in names if not LABEL_DIRECTORY_NAME.fullmatch(n))


def iter_files(root: Path) -> Iterator[Path]:
    """Yield the files below `root` in sorted order, following symlinks, except hidden and generated ones."""
    ancestors_by_path: dict[str, tuple[str, ...]] = {}
    for directory, subdirectories, names in os.walk(root, onerror=_report_unreadable, followlinks=True):
        ancestors, real_path = ancestors_by_path.pop(directory, ()), os.path.realpath(directory)
        if real_path in ancestors or (ancestors and is_label_export(Path(directory))):
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        parent = Path(directory)
        ancestors_by_path.update({str(parent / name): (*ancestors, real_path) for name in subdirectories})
        paths = (parent / name for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if not is_generated_file(path))


def _report_unreadable(error: OSError) -> None:
    logging.getLogger(__name__).warning("Skipping the directory %s: %s.", error.filename, error.strerror)
