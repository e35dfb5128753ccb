"""Small crops of a large image, on which `scale` tests a tile size, and their sharpness."""

from itertools import product

import cv2
import numpy as np

from mmfsod.data.records import Detections

PROBE_COUNT = 4  # In each of two rounds.
PATCH_SIDE = 96
# In squared gray levels. It keeps the rounding noise of a flat patch from counting as detail.
NOISE_ENERGY = 3


def select_probe_windows(pixels: np.ndarray, detections: Detections, side: int) -> np.ndarray:
    """Choose disjoint square crops that are likely to contain objects.

    Args:
        pixels: The (H, W, 3) image.
        detections: Those of the whole view. Half of the crops are centered on the best ones that fit.
        side: The crops' side in pixels, which is clipped to the image.

    Returns:
        Up to (2 `PROBE_COUNT`, 4) windows, by round. The other half are where the local contrast is highest.
    """
    image_size = np.array(pixels.shape[1::-1])
    shape = np.minimum(side, image_size)
    boxes = detections.boxes[(detections.boxes[:, 2:] - detections.boxes[:, :2]).max(1) < 0.7 * side]
    # A thumbnail with 24 samples across a crop, on which a blob of an object's size has a high response.
    step = max(1, side // 24)
    thumbnail = cv2.blur(pixels[::step, ::step].astype(np.float32), (2, 2))
    contrast = cv2.blur(np.abs(thumbnail - cv2.blur(thumbnail, (9, 9))).sum(2), (12, 12))[::4, ::4]
    rows, columns = np.unravel_index(np.argsort(-contrast, axis=None, kind="stable"), contrast.shape)

    corners: list[np.ndarray] = []
    sources = (boxes[:, :2] + boxes[:, 2:]) / 2, 4 * step * np.stack([columns, rows], 1)
    for half_round, centers in enumerate(2 * sources, 1):
        candidates = (centers - shape / 2).clip(0, image_size - shape).astype(int)
        while len(corners) < half_round * PROBE_COUNT // 2:
            for corner in corners:
                candidates = candidates[(np.abs(candidates - corner) >= shape).any(1)]
            if not len(candidates):
                break
            corners.append(candidates[0])
    return np.array([[*corner, *(corner + shape)] for corner in corners])


def measure_sharpness(pixels: np.ndarray, windows: np.ndarray, step: int) -> float:
    """Return the energy of the finest octave relative to that of the octave two below it, where it is high.

    Any part of an image may be out of focus, so this is the 90th percentile over small patches. It is above
    0.5 for an image that is resolved to the pixel, and about 0.2 for one that was enlarged three times.

    Args:
        pixels: The (H, W, 3) image, which is sampled on a grid.
        windows: (N, 4) regions that get further patches, in case the rest of the image is blank.
        step: The factor by which patches are reduced first, since finer detail would not reach the model.
    """
    side, ratios = PATCH_SIDE * step, []
    regions = [((0, 0, *pixels.shape[1::-1]), 8), *((window, 2) for window in windows)]
    for (x1, y1, x2, y2), count in regions:
        corners = np.linspace((x1, y1), (max(x1, x2 - side), max(y1, y2 - side)), count).astype(int)
        for x, y in product(*corners.T):
            patch = cv2.cvtColor(pixels[y : y + side, x : x + side], cv2.COLOR_RGB2GRAY)
            size = [max(1, length // step) for length in patch.shape[::-1]]
            level: np.ndarray = cv2.resize(patch, size, interpolation=cv2.INTER_AREA).astype(np.float32)
            energies = []
            for _ in range(3):
                reduced = cv2.pyrDown(level)
                energies.append(np.square(level - cv2.pyrUp(reduced, dstsize=level.shape[::-1])).mean())
                level = reduced
            ratios.append(energies[0] / (energies[2] + NOISE_ENERGY))
    return float(np.percentile(ratios, 90))
