"""TIFF pages and bands. Pillow decodes neither 16-bit color nor most multi-band layouts."""

from pathlib import Path

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from mmfsod.errors import UserError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def list_page_indices(tiff: TiffFile) -> list[int]:
    """Return the indices of the pages that are images, not overviews, thumbnails or masks."""
    indices = [index for index, page in enumerate(tiff.pages) if not page.aspage().subfiletype & 0b101]
    return indices or [0]


def has_intensity_samples(page: TiffPage) -> bool:
    """Whether the samples are gray or RGB values, not bits, palette indices or another color space."""
    photometrics = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    return page.photometric in photometrics and page.bitspersample not in (1, 2, 4)


def validate_bands(page: TiffPage, path: Path) -> None:
    """Raise `UserError` unless the page says which of its bands form a gray or a color image."""
    if page.imagedepth > 1:
        raise UserError(f"{path} is a volume of {page.imagedepth} slices. Save each as a page or a file.")
    band_count = page.samplesperpixel
    is_rgb_with_extra_band = page.photometric == PHOTOMETRIC.RGB and band_count == 4
    is_gray_or_rgb = band_count - has_alpha(page) in (1, 3) or is_rgb_with_extra_band
    if has_intensity_samples(page) and not is_gray_or_rgb:
        raise UserError(f"{path} has {band_count} bands. Save one band as a gray image, or three as RGB.")


def has_alpha(page: TiffPage) -> bool:
    is_tagged = any(extra != EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples)
    return is_tagged and page.samplesperpixel in (2, 4)


def has_nodata(page: TiffPage) -> bool:
    """Whether a fill value such as -9999 marks missing samples. They are decoded as float NaN."""
    return bool(page.nodata) and page.dtype != np.uint8


def read_page_samples(page: TiffPage) -> tuple[np.ndarray, np.ndarray | None]:
    """Decode a page for which `has_intensity_samples` is true.

    Returns:
        The (H, W, 1 or 3) samples with 0 as black, and the (H, W) bool mask of opaque pixels, if any.
    """
    planes = page.asarray(squeeze=False, maxworkers=1, buffersize=1 << 24)[:, 0]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    # Aerial images tag near infrared as alpha, so the band is only a mask and is never blended.
    opaque = samples[..., -1] != 0 if has_alpha(page) else None
    samples = samples[..., : 3 if samples.shape[2] >= 3 else 1]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        white = {"u": 2**page.bitspersample - 1, "i": -1}.get(samples.dtype.kind, 1)
        np.subtract(white, samples, out=samples)
    if has_nodata(page):
        samples = samples.astype(np.float32, copy=False)
        samples[samples == np.float32(page.nodata)] = np.nan
    return samples, opaque
