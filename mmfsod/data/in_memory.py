"""The inputs of the Python API: images as paths, bytes, Pillow images, arrays or tensors, and their boxes."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
from numpy.typing import ArrayLike
from PIL import Image

from mmfsod.data.formats.coco import write_coco_json
from mmfsod.data.images import read_image, read_image_header, to_rgb_array
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.data.value_ranges import ValueRanges
from mmfsod.errors import UserError

type ImageInput = (
    str | os.PathLike[str] | bytes | bytearray | io.BufferedIOBase | Image.Image | np.ndarray | torch.Tensor
)
# An image, its (N, 4) boxes as x1, y1, x2, y2 in pixels, and N class names or one for all boxes.
type LabeledImage = tuple[ImageInput, ArrayLike, str | Sequence[str]]

_CHANNEL_COUNTS = (1, 3, 4)
# Resampling an image in 0 to 1 undershoots less than this; mean and std normalization reaches about -2.
_MIN_TENSOR_VALUE = -0.5


def is_image_batch(value: object) -> bool:
    """Tell an iterable of images, or an array or tensor with a batch axis, from a single image."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim == 4 or (value.ndim == 1 and getattr(value.dtype, "kind", "") in ("O", "U"))
    return isinstance(value, Iterable) and not isinstance(
        value, str | bytes | bytearray | Mapping | io.IOBase
    )


def make_image_loader(image: ImageInput, value_ranges: ValueRanges) -> Callable[[], np.ndarray]:
    """Capture an image, so that the caller may then reuse or close the object that holds it.

    Args:
        image: An array has its channels last. A tensor has them first, unless only its last axis can be them.
        value_ranges: The scaling of samples that are not 8-bit.

    Returns:
        A function that returns the upright (H, W, 3) uint8 pixels. A file is decoded by each call.
    """
    if isinstance(image, str | os.PathLike):
        return partial(read_image, _find_image_file(image), value_ranges)
    if isinstance(image, bytes | bytearray | io.BufferedIOBase):
        return partial(_decode_content, _read_content(image), value_ranges)
    if isinstance(image, torch.Tensor):
        image = _convert_tensor(image, value_ranges)
    if not isinstance(image, Image.Image | np.ndarray):
        raise UserError(
            "An image is a path, the bytes of a file, a binary file object, a Pillow image, an array or a "
            f"tensor, not {type(image).__name__}."
        )
    try:
        return to_rgb_array(image, value_ranges).view
    except (OSError, ValueError, ZeroDivisionError) as error:  # Pillow decodes lazily.
        raise UserError(f"The image cannot be read ({error}).") from error


def write_labeled_images(directory: Path, samples: Iterable[LabeledImage], value_ranges: ValueRanges) -> Path:
    """Write images and boxes as a COCO data set.

    Args:
        directory: An empty directory.
        samples: (image, boxes, class names) for each image.
        value_ranges: The scaling of samples that are not 8-bit, if a model has fixed it.

    Returns:
        The label file.
    """
    usage = "data is the path of a data set, or an iterable of (image, boxes, class names)"
    if not isinstance(samples, Iterable):
        raise UserError(f"{usage}, not {type(samples).__name__}.")
    records = []
    for index, sample in enumerate(samples):
        if not (isinstance(sample, tuple | list) and len(sample) == 3):
            raise UserError(f"{usage}, but data[{index}] is not such a triple.")
        try:
            path = _write_image(directory / f"{index:06d}", sample[0], value_ranges)
            width, height, _ = read_image_header(path)
            records.append(Record(path.name, path, width, height, _parse_boxes(*sample[1:], width, height)))
        except UserError as error:
            raise UserError(f"data[{index}]: {error}") from error
    classes = tuple(dict.fromkeys(box.label for record in records for box in record.boxes))
    if not classes:
        raise UserError("data holds no box. Label some objects first.")
    write_coco_json(directory / "labels.json", LabelSet(classes, records))
    return directory / "labels.json"


def _find_image_file(path: str | os.PathLike[str]) -> Path:
    file = Path(os.fsdecode(path)).expanduser().absolute()
    if not file.is_file():
        raise UserError(
            f"There is no image file at {path}. For a directory, a glob or a video, call annotate. "
            "URLs are not downloaded."
        )
    return file


def _read_content(source: bytes | bytearray | io.BufferedIOBase) -> bytes:
    if not isinstance(source, io.BufferedIOBase):
        return bytes(source)
    try:
        if source.seekable():  # As in Pillow, so that a buffer that was just written can be passed.
            source.seek(0)
        return source.read()
    except (OSError, ValueError) as error:
        raise UserError(f"The image's file object cannot be read ({error}).") from error


def _decode_content(content: bytes, value_ranges: ValueRanges) -> np.ndarray:
    """The decoders of 16-bit and TIFF images need a file."""
    with tempfile.NamedTemporaryFile(prefix="mmfsod-", delete_on_close=False) as file:
        file.write(content)
        file.close()
        try:
            return read_image(Path(file.name), value_ranges)
        except UserError as error:
            raise UserError(str(error).replace(file.name, "The file")) from error


def _convert_tensor(tensor: torch.Tensor, value_ranges: ValueRanges) -> np.ndarray:
    if tensor.ndim == 3 and tensor.shape[0] in _CHANNEL_COUNTS:
        tensor = tensor.permute(1, 2, 0)
    if tensor.is_floating_point():
        tensor = tensor.float()  # NumPy has no bfloat16.
        if "float" not in value_ranges and (tensor < _MIN_TENSOR_VALUE).any():
            raise UserError(
                "The image tensor has negative values. Pass values from 0 to 1 or 0 to 255, without "
                "normalization: the model normalizes them."
            )
    return tensor.numpy(force=True)


def _write_image(stem: Path, image: ImageInput, value_ranges: ValueRanges) -> Path:
    """Keep the original bytes or sample type, so that the result equals that of training on files."""
    if isinstance(image, bytes | bytearray | io.BufferedIOBase):
        image = _read_content(image)
    elif isinstance(image, torch.Tensor):
        image = _convert_tensor(image, value_ranges)
    elif isinstance(image, Image.Image) and image.mode.startswith(("I", "F")):
        image = np.asarray(image)
    pixels = make_image_loader(image, value_ranges)()
    path = stem.with_suffix(".tif")  # The reader identifies the format by the content.
    if isinstance(image, str | os.PathLike):
        _find_image_file(image).copy(path)
    elif isinstance(image, bytes):
        path.write_bytes(image)
    else:
        is_deep = isinstance(image, np.ndarray) and image.dtype.itemsize > 1
        samples = np.atleast_3d(np.asarray(image))[..., :3] if is_deep else pixels
        tifffile.imwrite(path, np.broadcast_to(samples, pixels.shape), photometric="rgb")
    return path


def _parse_boxes(boxes: Any, names: Any, width: int, height: int) -> tuple[Box, ...]:
    try:
        xyxy = np.array(boxes.tolist() if isinstance(boxes, torch.Tensor) else boxes, np.float64)
        xyxy = np.atleast_2d(xyxy) if xyxy.size else xyxy.reshape(0, 4)
        names = [names] * len(xyxy) if isinstance(names, str) else list(names)
    except (TypeError, ValueError) as error:
        raise UserError(f"Expected (N, 4) boxes and N class names ({error}).") from error
    if xyxy.shape != (len(names), 4):
        raise UserError(f"Expected (N, 4) boxes and N class names, not {xyxy.shape} and {len(names)}.")
    if invalid := [name for name in names if not (isinstance(name, str) and name.strip())]:
        raise UserError(f"A class name is a non-empty string, not {invalid[0]!r}.")
    clipped = xyxy.clip(0, [width, height] * 2)
    is_valid = np.isfinite(xyxy).all(1) & (clipped[:, 2:] > clipped[:, :2]).all(1) & (xyxy.max(1) > 1)
    if not is_valid.all():
        raise UserError(
            f"The box {xyxy[~is_valid][0].tolist()} is not x1, y1, x2, y2 in the pixels of this "
            f"{width} x {height} image."
        )
    return tuple(Box(str(name), *box) for name, box in zip(names, clipped.tolist(), strict=True))
