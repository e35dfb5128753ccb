"""OpenCV's resizing of 8-bit images, in tensor operations that can be exported to ONNX.

The rounding matches OpenCV's, since a difference of one gray level can change which box survives NMS. Each
axis is a weighted sum over T taps: (N, T) source pixels and weights for N output pixels.
"""

import torch
from torch import Tensor

FIXED_POINT = 2048  # OpenCV's bilinear weights are whole multiples of its inverse.


def resize_like_opencv(image: Tensor, source: Tensor, target: Tensor, area: Tensor) -> Tensor:
    """Resize an image as `cv2.resize` does.

    Args:
        image: (H, W, C) uint8.
        source: (2,) height and width of `image`.
        target: (2,) height and width of the result.
        area: A bool scalar that selects INTER_AREA instead of INTER_LINEAR. If an axis is upsampled,
            INTER_AREA also has two taps.

    Returns:
        The resized image, as floats.
    """
    # With one more dimension, because the exporter computes with scalars in float32.
    source, target = source.double()[:, None], target.double()[:, None]
    averages = area & (source >= target).all()
    bilinear = _resize_bilinear(image, source, target, area)
    return torch.where(averages, _resize_area(image, source, target), bilinear)


def _resize_area(image: Tensor, source: Tensor, target: Tensor) -> Tensor:
    for axis in (1, 0):
        step = source[axis] / target[axis]
        start = _arange(target[axis])[:, None] * step
        pixel = start.floor() + _arange(step.ceil() + 1)
        covered = (torch.minimum(pixel + 1, start + step) - torch.maximum(pixel, start)).clamp(min=0)
        image = _sum_taps(image, axis, torch.minimum(pixel, source[axis] - 1), covered / step)
    # Only exact halving rounds a tie upwards.
    return (image + 0.125 * (source == 2 * target).all().float()).round()


def _resize_bilinear(image: Tensor, source: Tensor, target: Tensor, area: Tensor) -> Tensor:
    def compute_taps(axis: int) -> tuple[Tensor, Tensor]:
        index, zoom = _arange(target[axis])[:, None], target[axis] / source[axis]
        center = ((index + 0.5) * (1 / zoom) - 0.5).float().double()
        first = torch.where(area, index * (1 / zoom), center).floor()
        fraction = torch.where(area, (index + 1 - (first + 1) * zoom).clamp(min=0), center).float()
        fraction = fraction - fraction.floor()
        pixel = torch.minimum(torch.cat([first, first + 1], 1).clamp(min=0), source[axis] - 1)
        return pixel, (torch.cat([1 - fraction, fraction], 1) * FIXED_POINT).round()

    horizontal = (_sum_taps(image, 1, *compute_taps(1)) / 2**4).floor()
    rows, weights = compute_taps(0)
    terms = (horizontal[rows.long()].double() * weights[:, :, None, None].double() / 2**16).floor().float()
    return ((terms.sum(1) + 2) / 4).floor()


def _arange(count: Tensor) -> Tensor:
    return torch.arange(count.long()[0]).double()  # type: ignore[call-overload]


def _sum_taps(image: Tensor, axis: int, pixels: Tensor, weights: Tensor) -> Tensor:
    lines = image.transpose(0, axis)[pixels.long()].float()
    return (lines * weights[:, :, None, None].float()).sum(1).transpose(0, axis)
