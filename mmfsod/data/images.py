"""Image files as upright 8-bit RGB."""

import logging
import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError
from pillow_heif import register_heif_opener
from tifffile import TiffFile, TiffPage

from mmfsod.data import tiff
from mmfsod.data.value_ranges import ValueRanges, compute_value_ranges, scale_samples, split_rows
from mmfsod.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"),
    *(".avif", ".heic", ".heif", ".jp2", ".j2k"),
)
MAX_PIXELS = 150_000_000
MAX_DECODED_BYTES = 8 * MAX_PIXELS

# Listed, because some of Pillow's other decoders (EPS) run an external program.
_DECODERS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")
# The further images of a JPEG or HEIF file are previews, depth maps or gain maps.
_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_DEFAULT_DURATION_MS = 100  # As in browsers.

logger = logging.getLogger(__name__)
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class _Decoded(NamedTuple):
    samples: np.ndarray  # (H, W, 1 or 3), as stored
    alpha: np.ndarray | None = None  # (H, W)
    orientation: int = 1


class ImageLayout(NamedTuple):
    """The images in one file."""

    pixel_count: int  # Of the largest image.
    page_indices: list[int]  # More than one only in a TIFF.
    is_animated: bool


def read_image(
    path: Path, value_ranges: ValueRanges | None = None, page_index: int | None = None
) -> np.ndarray:
    """Decode an image file, or the first frame of an animation.

    Args:
        path: The file.
        value_ranges: The scaling of samples that are not 8-bit; see `measure_value_ranges`.
        page_index: The page of a TIFF. Without it, a TIFF of several pages raises `UserError`.

    Returns:
        A writable, upright (H, W, 3) uint8 array.
    """
    with _translate_errors(path):
        return _convert_to_rgb(_decode_file(path, page_index), value_ranges, path)


def read_image_header(path: Path) -> tuple[int, int, int]:
    """Return the upright width and height, and the EXIF orientation (1 to 8) of the stored pixels."""
    with _translate_errors(path), _open_image(path) as image:
        width, height = _get_stored_size(image)
        orientation = _get_orientation(image)
    return (height, width, orientation) if orientation >= 5 else (width, height, orientation)


def read_layout(path: Path) -> ImageLayout:
    """Read from the headers which images a file holds."""
    with _translate_errors(path):
        if _is_tiff(path):
            with TiffFile(path) as file:
                indices = tiff.list_page_indices(file)
                pages = (file.pages[index].aspage() for index in indices)
                return ImageLayout(max(page.imagewidth * page.imagelength for page in pages), indices, False)
        with Image.open(path, formats=_DECODERS) as image:
            is_animated = image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False)
            return ImageLayout(image.width * image.height, [0], is_animated)


def read_animation(path: Path) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each frame of a GIF, PNG, WebP or AVIF file: its (H, W, 3) pixels and duration in seconds."""
    with _translate_errors(path), _open_image(path) as image:
        assert isinstance(image, Image.Image)
        for frame in ImageSequence.Iterator(image):
            yield to_rgb_array(frame), (frame.info.get("duration") or _DEFAULT_DURATION_MS) / 1000


def to_rgb_array(image: Image.Image | np.ndarray, value_ranges: ValueRanges | None = None) -> np.ndarray:
    """Convert an image in memory as `read_image` converts a file.

    Args:
        image: A Pillow image, or a gray, RGB or RGBA array with channels last.
        value_ranges: The scaling of samples that are not 8-bit.

    Returns:
        A new (H, W, 3) uint8 array.
    """
    if isinstance(image, Image.Image):
        return _convert_to_rgb(_decode_with_pillow(image), value_ranges, "The image")
    has_image_shape = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4))
    if not has_image_shape or image.size == 0 or image.dtype.kind not in "buif":
        raise UserError(
            f"An image array holds numbers shaped (H, W), (H, W, 3) or (H, W, 4), "
            f"not {image.dtype} shaped {image.shape}."
        )
    samples = image * np.uint8(255) if image.dtype == bool else image.copy()
    return _convert_to_rgb(_split_alpha(samples), value_ranges, "The image array")


def measure_value_ranges(paths: Iterable[Path], stored: ValueRanges | None = None) -> dict[str, list[float]]:
    """Choose the scaling of a data set's images that are not 8-bit. Only those are decoded.

    Args:
        paths: The image files. An unreadable one is skipped here, and reported when it is read.
        stored: A model's ranges, which take precedence.

    Returns:
        [black, white] by sample type; empty for 8-bit images.
    """
    stored = stored or {}

    def decode_deep_images() -> Iterator[np.ndarray]:
        for path in paths:
            if path.suffix.lower() in (".jpg", ".jpeg"):  # Always 8-bit; a benchmark has 100,000 of them.
                continue
            with suppress(UserError), _translate_errors(path):
                for page_index in read_layout(path).page_indices if _is_tiff(path) else [0]:
                    with _open_image(path, page_index) as image:
                        sample_type = _get_deep_sample_type(image)
                    if sample_type and sample_type not in stored:
                        yield _decode_file(path, page_index).samples

    measured = compute_value_ranges(decode_deep_images())
    for sample_type in measured.keys() - stored.keys():
        logger.info("Scaling %s images from %g (black) to %g (white).", sample_type, *measured[sample_type])
    return measured | {sample_type: list(limits) for sample_type, limits in stored.items()}


def orient_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation (1 to 8) to an (H, W, C) array, and return a contiguous array."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    oriented = pixels[::row_step, ::column_step]
    return oriented if orientation == 1 and oriented.flags.c_contiguous else oriented.copy()


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # Pillow warns of invalid metadata, and of sizes below MAX_PIXELS.
            warnings.filterwarnings("ignore", module="PIL")
            yield
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(f"Out of memory while decoding {path}. Free memory, or cut it into tiles.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} has over {MAX_PIXELS:,} pixels. Shrink it or cut it into tiles.") from error
    except UnidentifiedImageError as error:
        cause = f"it is damaged, or none of {', '.join(_DECODERS)}"
        raise UserError(
            f"{path} cannot be read as an image ({cause}). Convert, replace or remove it."
        ) from error
    except Exception as error:  # The decoders raise many types on a damaged file.
        raise UserError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in tiff.SIGNATURES


@contextmanager
def _open_image(path: Path, page_index: int | None = None) -> Iterator[Image.Image | TiffPage]:
    """Read and validate the header, without decoding pixels."""
    if not _is_tiff(path):
        with Image.open(path, formats=_DECODERS) as image:
            _validate_size(image)
            yield image
        return
    with TiffFile(path) as file:
        indices = tiff.list_page_indices(file) if page_index is None else [page_index]
        if len(indices) > 1:
            raise UserError(
                f"{path} has {len(indices)} pages. Save each page as a file or, if the pages are bands, "
                "save one as a gray image or three as RGB."
            )
        page = file.pages[indices[0]].aspage()
        _validate_size(page)
        tiff.validate_bands(page, path)
        if page.nbytes > MAX_DECODED_BYTES:
            raise UserError(f"{path} decodes to over {MAX_DECODED_BYTES:,} bytes. Cut it into tiles.")
        yield page


def _get_stored_size(image: Image.Image | TiffPage) -> tuple[int, int]:
    return (image.imagewidth, image.imagelength) if isinstance(image, TiffPage) else image.size


def _validate_size(image: Image.Image | TiffPage) -> None:
    width, height = _get_stored_size(image)
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if width * height == 0:
        raise ValueError(f"its size is {width} x {height}")


def _get_orientation(image: Image.Image | TiffPage) -> int:
    """As in browsers and OpenCV, XMP and an invalid EXIF block have no effect."""
    orientation = None
    if isinstance(image, TiffPage):
        orientation = image.tags.valueof(ExifTags.Base.Orientation)
    elif image.format != "TIFF":  # Pillow applies a TIFF's orientation itself.
        with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
            exif = Image.Exif()
            exif.load(image.info.get("exif") or b"")
            orientation = exif.get(ExifTags.Base.Orientation)
    return int(orientation) if orientation is not None and orientation in range(1, 9) else 1


def _get_deep_sample_type(image: Image.Image | TiffPage) -> str | None:
    """Return the sample type of a file whose samples may not be 8-bit."""
    if isinstance(image, TiffPage):
        if not tiff.has_intensity_samples(image) or image.dtype is None or image.dtype == np.uint8:
            return None
        return "float" if image.dtype.kind == "f" or tiff.has_nodata(image) else "integer"
    if image.mode == "F":
        return "float"
    return "integer" if image.mode.startswith("I") or _may_be_truncated_by_pillow(image) else None


def _may_be_truncated_by_pillow(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of 16-bit color, which is almost black for 12-bit data."""
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "PPM", "JPEG2000"):
        return False
    arguments = image.tile[0].args  # type: ignore[attr-defined]
    return image.format == "JPEG2000" or ";16" in arguments or arguments[-1] == 65535


def _decode_file(path: Path, page_index: int | None) -> _Decoded:
    with _open_image(path, page_index) as image:
        orientation = _get_orientation(image)
        if isinstance(image, TiffPage):
            if tiff.has_intensity_samples(image):
                return _Decoded(*tiff.read_page_samples(image), orientation)
            with Image.open(path, formats=["TIFF"]) as pillow_image:
                pillow_image.seek(image.index)
                return _decode_with_pillow(pillow_image)
        if not _may_be_truncated_by_pillow(image):
            return _decode_with_pillow(image)
    import cv2

    bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgr is None:
        raise ValueError("its pixel data are damaged")
    samples, alpha, _ = _split_alpha(bgr)
    return _Decoded(samples[..., ::-1], alpha, orientation)


def _decode_with_pillow(image: Image.Image) -> _Decoded:
    orientation = _get_orientation(image)  # Before decoding, so that it agrees with `read_image_header`.
    image.load()
    if image.mode.startswith(("I", "F")):
        return _Decoded(np.asarray(image)[..., None], None, orientation)
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for rows in split_rows(image.height, image.width):
        chunk = image.crop((0, rows.start, image.width, rows.stop))
        if chunk.has_transparency_data:
            chunk = Image.alpha_composite(Image.new("RGBA", chunk.size, "white"), chunk.convert("RGBA"))
        pixels[rows] = np.asarray(chunk if chunk.mode == "RGB" else chunk.convert("RGB"))
    return _Decoded(pixels, None, orientation)


def _split_alpha(samples: np.ndarray) -> _Decoded:
    samples = np.atleast_3d(samples)
    return _Decoded(samples[..., :3], samples[..., 3] if samples.shape[2] == 4 else None)


def _convert_to_rgb(decoded: _Decoded, value_ranges: ValueRanges | None, name: object) -> np.ndarray:
    samples, alpha, orientation = decoded
    pixels = scale_samples(samples, value_ranges, name)
    if alpha is not None:
        # An alpha band may have the depth of the data, not that of its dtype.
        opaque = 255 if alpha.dtype == np.uint8 else float(alpha.max()) or 1
        for rows in split_rows(*alpha.shape):
            pixels[rows] = np.rint(255 - (255 - pixels[rows]) * (alpha[rows, :, None] / opaque))
    del decoded, samples, alpha  # Frees the deep samples before `orient_pixels` copies.
    pixels = orient_pixels(pixels, orientation)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
