"""Choosing an image's tile size from its content.

An image that is much larger than the training images shows either a larger area at the learned scale, which
needs tiles, or a similar area at a higher resolution, which does not. The evidence for a scale is the sum of
its detections' scores above the model's threshold, in the whole view or in a few probe crops.
"""

import math
from typing import NamedTuple

import numpy as np

from mmfsod.data.records import Detections
from mmfsod.data.tiles import MIN_TILE_SIZE
from mmfsod.inference.merging import EDGE_MARGIN, is_near_inner_edge
from mmfsod.inference.probes import PROBE_COUNT, measure_sharpness, select_probe_windows
from mmfsod.inference.views import build_window_example, detect_views, get_square_side
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.storage.model_file import ModelInfo
from mmfsod.storage.provenance import STATISTICS_KEY, get_first_provenance

# An image up to this multiple of the training images' size is treated like them, without probes.
MAX_ORDINARY_RATIO = 1.8
# Up to this multiple, the whole view still shows most objects, so a view without any is taken to be empty.
MAX_VISIBLE_RATIO = 3.2
# The long side of a 45-megapixel photograph. A larger image is rarely a single shot of a few objects.
MAX_PHOTO_SIDE = 8192
CANDIDATE_RATIO = 2.5  # Between successive candidate tile sizes.
PROBE_FRACTION = 0.4  # Of a tile's side.
MIN_SHARPNESS = 0.45
# Detections below this fraction of their class's training size suggest that the view is too coarse.
MIN_RELATIVE_SIZE = 0.7
# The evidence of one clear detection, and of about two.
MIN_WHOLE_EVIDENCE, MIN_PROBE_EVIDENCE = 0.25, 0.4
SECOND_ROUND_WEIGHT = 0.75  # More probes also find more false detections.


class LearnedScale(NamedTuple):
    """The scale of a model's training images, in image pixels."""

    image_side: float  # Their median long side.
    tile_size: int  # The tile size at which an object of a given size in pixels is seen as in training.
    is_tiled: bool  # Whether the training images were cut into such tiles.


def get_learned_scale(info: ModelInfo) -> LearnedScale | None:
    """Return the scale that `fit` stored, or None for a model without one."""
    provenance = get_first_provenance(info)
    if not (image_sides := provenance.get(STATISTICS_KEY, {}).get("image_sides")):
        return None
    if tile_size := provenance.get("tile_size"):
        return LearnedScale(image_sides[0], tile_size, True)
    square_side = get_square_side(info.test_size)
    resize_factor = min(info.test_size["long_side"] / image_sides[0], square_side / image_sides[1])
    return LearnedScale(image_sides[0], max(MIN_TILE_SIZE, round(square_side / resize_factor)), False)


def choose_tile_size(model: FewShotRCNN, info: ModelInfo, pixels: np.ndarray, whole: Detections) -> int:
    """Choose the tile size for one image.

    Args:
        model: The detector.
        info: Its metadata.
        pixels: The (H, W, 3) image.
        whole: The detections in the image when it is resized whole.

    Returns:
        The tile size in image pixels. The image's long side or more stands for no tiling.
    """
    long_side, square_side = max(pixels.shape[:2]), get_square_side(info.test_size)
    learned = get_learned_scale(info)
    # Without a stored scale, the only candidate to go by is one input pixel for each image pixel.
    image_side, native_size, is_tiled = learned or (1.4 * info.test_size["long_side"], square_side, False)
    ratio = long_side / image_side
    if ratio <= MAX_ORDINARY_RATIO:
        return native_size if is_tiled else long_side

    def select_windows(tile_size: int) -> np.ndarray:
        return select_probe_windows(pixels, whole, round(PROBE_FRACTION * tile_size))

    def measure_evidence(tile_size: int, required: float = math.inf) -> float:
        first, second = np.split(select_windows(tile_size), [PROBE_COUNT])
        evidence = _measure_probe_evidence(model, info, pixels, first, tile_size)
        if required / 4 <= evidence < required or required == math.inf:  # Inconclusive so far.
            evidence += SECOND_ROUND_WEIGHT * _measure_probe_evidence(model, info, pixels, second, tile_size)
        return evidence

    # From the learned scale to the one at which objects have their learned fraction of the frame.
    coarsest_size = native_size * ratio if is_tiled else long_side
    step_count = max(1, round(math.log(coarsest_size / native_size, CANDIDATE_RATIO)))
    candidates = np.geomspace(native_size, coarsest_size, step_count + 1).round().astype(int).tolist()
    if is_tiled:  # A coarser probe covers more objects, so its evidence is discounted.
        return max(candidates, key=lambda size: measure_evidence(size) * (native_size / size) ** 0.5)

    whole_evidence = _sum_evidence(whole.scores, info)
    is_sharp = (
        measure_sharpness(
            pixels, select_windows(native_size)[:PROBE_COUNT], max(1, native_size // square_side)
        )
        >= MIN_SHARPNESS
    )
    is_undersized = _measure_relative_size(whole, long_side, info) < MIN_RELATIVE_SIZE
    if not is_sharp and (not learned or (whole_evidence >= MIN_WHOLE_EVIDENCE and not is_undersized)):
        return long_side

    # The probes cover a small part of the image, so they need less evidence than the whole view has.
    required = max(MIN_PROBE_EVIDENCE, 0 if is_undersized else whole_evidence / 4)
    if not learned:
        required = max(2 * MIN_PROBE_EVIDENCE, whole_evidence)
    evidences = {}
    for tile_size in candidates[:-1]:
        evidences[tile_size] = measure_evidence(tile_size, required)
        if evidences[tile_size] >= required:
            return tile_size

    # The probes can miss sparse objects. Needless tiles only cost time, while missing ones lose the objects.
    is_empty = whole_evidence < MIN_WHOLE_EVIDENCE
    has_weak_evidence = max(evidences.values()) > max(whole_evidence, MIN_PROBE_EVIDENCE / 2)
    if long_side > MAX_PHOTO_SIDE:
        may_be_sparse = is_empty or is_sharp
    else:
        may_be_sparse = is_empty and (has_weak_evidence or (is_sharp and ratio > MAX_VISIBLE_RATIO))
    return native_size if learned and may_be_sparse else long_side


def _sum_evidence(scores: np.ndarray, info: ModelInfo) -> float:
    return float((scores - info.score_thr).clip(0).sum())


def _measure_probe_evidence(
    model: FewShotRCNN, info: ModelInfo, pixels: np.ndarray, windows: np.ndarray, tile_size: int
) -> float:
    """Truncated detections do not count: at too fine a scale, they are the parts of larger objects."""
    examples = [build_window_example(pixels, window, tile_size, info.test_size) for window in windows]
    image_window, margin = np.array([0, 0, *pixels.shape[1::-1]]), EDGE_MARGIN * PROBE_FRACTION * tile_size
    evidence = 0.0
    for window, ((boxes, scores, _), _) in zip(windows, detect_views(model, info, examples), strict=True):
        is_truncated = is_near_inner_edge(boxes + np.tile(window[:2], 2), window, image_window, margin)
        evidence += _sum_evidence(scores[~is_truncated], info)
    return evidence


def _measure_relative_size(detections: Detections, long_side: int, info: ModelInfo) -> float:
    """Return the detections' mean fraction of the frame, relative to their classes' in training, or 1."""
    learned_sides = get_first_provenance(info).get(STATISTICS_KEY, {}).get("relative_box_sides", {})
    expected = np.array([learned_sides.get(name, 0) for name in info.classes])[detections.labels]
    sides = np.sqrt((detections.boxes[:, 2:] - detections.boxes[:, :2]).prod(axis=1)) / long_side
    weights = detections.scores - info.score_thr
    valid = (weights > 0) & (expected > 0) & (sides > 0)
    if not valid.any():
        return 1
    return math.exp(np.average(np.log(sides[valid] / expected[valid]), weights=weights[valid]))
