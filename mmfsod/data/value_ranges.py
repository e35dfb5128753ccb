"""Scaling of samples that are not 8-bit, by one range for a whole data set.

A 16-bit file does not say whether it holds 12-bit, 16-bit or thermal data. The range is therefore measured
once, on the training images, and stored in the model.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from mmfsod.errors import UserError

# The values that become 0 and 255, by sample type: "integer" or "float".
type ValueRanges = Mapping[str, Sequence[float]]

WHITE_LEVELS = {"integer": (255, 4095, 65535), "float": (1, 255, 4095, 65535)}
# Calibration and resampling overshoot black and white by up to this fraction of the white level.
OVERSHOOT = 0.05
# Data that span less of the white level would keep fewer than 32 gray levels.
MIN_SPAN_FRACTION = 1 / 8
CHUNK_PIXELS = 1 << 20


def get_sample_type(samples: np.ndarray) -> str:
    return "float" if samples.dtype.kind == "f" else "integer"


def split_rows(height: int, width: int) -> Iterator[slice]:
    """Yield row slices of about `CHUNK_PIXELS`, so that no temporary is as large as the image."""
    step = max(1, CHUNK_PIXELS // width)
    return (slice(start, min(start + step, height)) for start in range(0, height, step))


def compute_value_ranges(images: Iterable[np.ndarray]) -> dict[str, list[float]]:
    """Choose one range for each sample type in `images`.

    Args:
        images: (H, W, C) arrays of color or gray samples. Those of dtype uint8 are ignored.

    Returns:
        [black, white] by sample type.
    """
    extremes: dict[str, list[float]] = {}
    for samples in images:
        if samples.dtype != np.uint8:
            extremes.setdefault(get_sample_type(samples), []).extend(_find_extremes(samples))
        del samples  # Frees this image before the next one is decoded.
    return {
        sample_type: _choose_range(min(values, default=0), max(values, default=0), sample_type)
        for sample_type, values in extremes.items()
    }


def scale_samples(samples: np.ndarray, value_ranges: ValueRanges | None, name: object) -> np.ndarray:
    """Map samples linearly to 8 bits.

    Args:
        samples: (H, W, C). NaN becomes 0.
        value_ranges: The data set's ranges. Without one for this sample type, it is computed from the image.
        name: The image, for the error message.

    Returns:
        (H, W, C) uint8.

    Raises:
        UserError: If the image lies outside the range, so that clipping would erase it.
    """
    if samples.dtype == np.uint8:
        return samples
    sample_type = get_sample_type(samples)
    black, white = (value_ranges or {}).get(sample_type) or _choose_single_image_range(samples)
    scaled, clipped_count = np.empty(samples.shape, np.uint8), 0
    for rows in split_rows(*samples.shape[:2]):
        values = (samples[rows].astype(np.float64) - black) / (white - black)
        clipped_count += int(np.count_nonzero(np.abs(values - 0.5) > 0.5 + OVERSHOOT))
        scaled[rows] = np.rint(np.nan_to_num(values.clip(0, 1)) * 255)
    if clipped_count > samples.size / 2 and sample_type in (value_ranges or {}):
        raise UserError(
            f"{name} has {clipped_count / samples.size:.0%} of its values outside {black:g} to {white:g}, "
            "the value range of the model's images. Convert it to that range, or fit on such images."
        )
    return scaled


def _find_extremes(samples: np.ndarray) -> Iterator[float]:
    """Yield each chunk's minimum and maximum after a 3 x 3 median, which removes hot and dead pixels."""
    import cv2

    for rows in split_rows(*samples.shape[:2]):
        filtered = cv2.medianBlur(np.ascontiguousarray(samples[rows], np.float32), 3)
        if (finite := filtered[np.isfinite(filtered)]).size:
            yield from (float(finite.min()), float(finite.max()))


def _choose_single_image_range(samples: np.ndarray) -> list[float]:
    """Values within 0 to 1 or 0 to 255 are a converted 8-bit image, whose contrast must not change."""
    sample_type = get_sample_type(samples)
    minimum, maximum = samples.min(), samples.max()
    if minimum >= 0 and maximum <= 255:
        return _choose_range(0, float(maximum), sample_type, stretch=False)
    return compute_value_ranges([samples])[sample_type]


def _choose_range(minimum: float, maximum: float, sample_type: str, stretch: bool = True) -> list[float]:
    levels = WHITE_LEVELS[sample_type]
    white = next((level for level in levels if maximum <= level * (1 + OVERSHOOT)), maximum)
    span = maximum - minimum
    if stretch and span and (span < white * MIN_SPAN_FRACTION or minimum < -white * OVERSHOOT):
        return [minimum - span / 2, maximum + span / 2]  # The margin allows for drift in later images.
    return [0, white]
