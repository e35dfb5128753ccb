"""What `predict` reads: image and video files, named by a path, a directory or a glob."""

import glob
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmfsod.data.formats.layout import is_image, iter_files
from mmfsod.data.images import read_animation, read_image, read_layout
from mmfsod.data.value_ranges import ValueRanges
from mmfsod.data.video import FrameTiming, read_video
from mmfsod.errors import UserError
from mmfsod.ownership import is_generated_file, is_label_export

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"),
    *(".mts", ".m2ts", ".3gp", ".flv", ".ogv"),
)
# Images without a decoder. They count as unreadable files, since their omission would go unnoticed.
UNSUPPORTED_IMAGE_SUFFIXES = (".jxl", ".exr")


class Frame(NamedTuple):
    """A still image, a page of a TIFF, or a frame of a video. `read` raises `UserError` if it is damaged."""

    name: str
    path: Path
    read: Callable[[], np.ndarray]
    pixel_count: int = 0
    timing: FrameTiming | None = None


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_files(source: str | Path) -> dict[str, Path]:
    """List the images and videos at `source`, without generated files.

    Args:
        source: A file, a directory or a glob pattern.

    Returns:
        The files by their path relative to the directory, or to the common directory of the matches.
    """
    path = Path(source).expanduser().absolute()
    if path.is_file():
        return {path.name: path}
    candidates = list(iter_files(path)) if path.is_dir() else _expand_glob(Path(source).expanduser())
    converted = {file.with_suffix("") for file in candidates if is_image(file.name)}

    def is_input(file: Path) -> bool:
        if file.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES:
            return file.with_suffix("") not in converted
        return (is_image(file.name) or is_video(file)) and not is_generated_file(file)

    files = list(filter(is_input, candidates))
    if not files:
        raise UserError(f"There is no image or video at {source}. Give a file, a directory or a quoted glob.")
    root = path if path.is_dir() else os.path.commonpath([file.parent for file in files])
    return {file.relative_to(root).as_posix(): file for file in files}


def iterate_frames(name: str, path: Path, value_ranges: ValueRanges) -> Iterator[Frame]:
    """Yield the frames of one file. Stills are decoded by `Frame.read`, and videos during iteration.

    Args:
        name: The file's name in the outputs.
        path: The file.
        value_ranges: The scaling of samples that are not 8-bit.

    Yields:
        Every readable frame and then, if part of the file is unreadable, one whose `read` raises.
    """
    try:
        if is_video(path):
            yield from _wrap_video_frames(name, path, read_video(path))
        elif (layout := read_layout(path)).is_animated:
            yield from _wrap_video_frames(name, path, _read_timed_animation(path))
        else:
            for number, page_index in enumerate(layout.page_indices):
                page_name = f"{name}/page_{number:06d}" if len(layout.page_indices) > 1 else name
                read = partial(read_image, path, value_ranges, page_index)
                yield Frame(page_name, path, read, layout.pixel_count)
    except UserError as error:
        yield Frame(name, path, partial(_raise_user_error, str(error)))


def _expand_glob(pattern: Path) -> list[Path]:
    """The copies of images in a label export match only if `pattern` names that directory."""
    matches = map(Path, glob.iglob(str(pattern), recursive=True))  # noqa: PTH207 (may be absolute)
    files = {match.absolute() for match in matches if not match.is_dir()}
    directories = {parent for file in files for parent in file.parents if parent.name not in pattern.parts}
    exports = set(filter(is_label_export, directories))
    return sorted(file for file in files if exports.isdisjoint(file.parents))


def _read_timed_animation(path: Path) -> Iterator[tuple[int, np.ndarray, FrameTiming]]:
    timestamp = 0.0
    for index, (pixels, duration) in enumerate(read_animation(path)):
        yield index, pixels, FrameTiming(timestamp, duration)
        timestamp += duration


def _wrap_video_frames(
    name: str, path: Path, frames: Iterator[tuple[int, np.ndarray, FrameTiming]]
) -> Iterator[Frame]:
    for index, pixels, timing in frames:
        yield Frame(f"{name}/frame_{index:06d}", path, pixels.view, pixels.size // 3, timing)


def _raise_user_error(message: str) -> np.ndarray:
    raise UserError(message)
