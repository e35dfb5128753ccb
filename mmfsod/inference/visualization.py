"""Rendering of detections on images and videos.

A drawing is `<name>.detections.jpg` or `.mp4` and ends with `DRAWING_MARK`. Only such files are overwritten.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from mmfsod.data.formats.writers import make_unique_stem
from mmfsod.data.images import measure_value_ranges, read_image
from mmfsod.data.records import Detections, Record
from mmfsod.data.video import FrameTiming, open_video_writer
from mmfsod.errors import UserError
from mmfsod.files import atomic_path
from mmfsod.inference.captions import render_caption
from mmfsod.ownership import DRAWING_MARK, DRAWING_SUFFIXES, is_replaceable
from mmfsod.staging import stage_outputs

IMAGE_SUFFIX, VIDEO_SUFFIX = DRAWING_SUFFIXES
MAX_JPEG_SIDE = 65_500
MAX_CAPTIONS = 40
MAX_LINE_WIDTH = 1000


@dataclass(frozen=True)
class DrawingStyle:
    """How detections are drawn.

    Args:
        captions: Whether each box has its class name. None draws captions for up to `MAX_CAPTIONS` boxes,
            and a legend with the count of each class for more.
        scores: Whether a caption includes the score.
        line_width: In pixels. None scales it with the image and the boxes.
    """

    captions: bool | None = None
    scores: bool = True
    line_width: int | None = None

    def __post_init__(self) -> None:
        if self.line_width is not None and self.line_width not in range(1, MAX_LINE_WIDTH + 1):
            raise UserError(f"The line width is {self.line_width!r}; expected 1 to {MAX_LINE_WIDTH} pixels.")


DEFAULT_STYLE = DrawingStyle()


@cache
def get_class_color(label: int) -> tuple[int, int, int]:
    """Return the RGB color of the class with index `label`: ten dark colors, and then ten light ones."""
    red, green, blue, _ = colormaps["tab20"](2 * label % 20 + label // 10 % 2, bytes=True)
    return int(red), int(green), int(blue)


def draw_detections(
    pixels: np.ndarray,
    detections: Detections,
    classes: Sequence[str],
    score_thr: float,
    style: DrawingStyle = DEFAULT_STYLE,
) -> Image.Image:
    """Draw the boxes that score at least `score_thr` on a copy of the (H, W, 3) `pixels`, the best on top."""
    image = Image.fromarray(pixels)
    boxes, scores, labels = (field[detections.scores >= score_thr][::-1] for field in detections)
    if not len(boxes):
        return image
    image_unit = max(1, round(min(max(image.size), 4 * min(image.size)) / 300))
    # Small objects in a large image get thin lines and small captions, which would otherwise hide them.
    box_side = math.sqrt(statistics.median((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in boxes.tolist()))
    unit = min(max(round(box_side / 20), 1), image_unit)
    canvas = ImageDraw.Draw(image)
    for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
        canvas.rectangle(box, outline=get_class_color(label), width=int(style.line_width or unit))
    if style.captions is None and len(boxes) > MAX_CAPTIONS:
        for row, (label, count) in enumerate(sorted(Counter(labels.tolist()).items())):
            entry = render_caption(
                f"{classes[label]}: {count}", get_class_color(label), max(12, 3 * image_unit)
            )
            image.paste(entry, (0, row * entry.height))
    elif style.captions is not False:
        for box, score, label in zip(boxes.tolist(), scores.tolist(), labels.tolist(), strict=True):
            text = f"{classes[label]} {score:.2f}" if style.scores else classes[label]
            caption = render_caption(text, get_class_color(label), max(10, 6 * unit))
            left = min(box[0], image.width - caption.width)
            image.paste(caption, (max(int(left), 0), max(int(box[1]) - caption.height, 0)))
    return image


def save_drawings(
    directory: Path,
    records: Sequence[Record],
    detections: Sequence[Detections],
    classes: Sequence[str],
    score_thr: float,
) -> None:
    """Write one drawing for each record into `directory`: all of them, or none after an error."""
    used_stems: set[str] = set()
    value_ranges = measure_value_ranges(record.path for record in records)
    with stage_outputs(directory) as staging_directory:
        for record, record_detections in zip(records, detections, strict=True):
            path = staging_directory / choose_drawing_name(directory, record.name, IMAGE_SUFFIX, used_stems)
            pixels = read_image(record.path, value_ranges)
            write_drawing(path, draw_detections(pixels, record_detections, classes, score_thr))


def choose_drawing_name(directory: Path, name: str, suffix: str, used_stems: set[str]) -> str:
    """Return a file name that is neither in `used_stems` nor that of a user's file in `directory`."""
    while True:
        file_name = make_unique_stem(name, used_stems) + suffix
        if is_replaceable(directory / file_name):
            return file_name


def write_drawing(path: Path, image: Image.Image) -> None:
    """Save `image` as a marked JPEG, downscaled if a side exceeds the format's limit."""
    if (scale := MAX_JPEG_SIDE / max(image.size)) < 1:
        image = image.resize([max(1, round(side * scale)) for side in image.size])
    with _open_marked_path(path) as temporary_path:
        image.save(temporary_path, quality=90)


@contextmanager
def open_drawing_video(path: Path) -> Iterator[Callable[[Image.Image, FrameTiming], None]]:
    """Yield a function that appends a frame to the marked video at `path`."""
    with _open_marked_path(path) as temporary_path, open_video_writer(temporary_path) as write_frame:
        yield write_frame


@contextmanager
def _open_marked_path(path: Path) -> Iterator[Path]:
    with atomic_path(path, durable=False) as temporary_path:
        yield temporary_path
        with temporary_path.open("ab") as file:
            file.write(DRAWING_MARK)
