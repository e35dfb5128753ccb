"""Detection in a user's images of any size: whole, or in a pyramid of overlapping tiles."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, groupby, islice
from typing import NamedTuple

import mmfsod.compat  # noqa: F401  # isort: skip
import cv2
import numpy as np

from mmfsod.data.records import Detections
from mmfsod.data.tiles import (
    OVERLAP,
    TileOption,
    compute_tile_windows,
    list_pyramid_levels,
    validate_tile_option,
)
from mmfsod.data.training_set import Example, build_inference_example
from mmfsod.inference.limits import get_user_max_detections
from mmfsod.inference.merging import View, merge_views
from mmfsod.inference.prefetch import THREAD_COUNT, parallel_map, prefetch_map
from mmfsod.inference.scale import choose_tile_size
from mmfsod.inference.views import ViewResult, build_window_example, detect_views, get_batch_size
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.progress import track_progress
from mmfsod.storage.model_file import ModelInfo

# Loading, resizing, detection and drawing each queue THREAD_COUNT + 1 items, which have this budget in all.
MAX_QUEUED_BYTES = 900 * 2**20
# A batch has at most this many bytes of pixels, and a larger image is processed alone.
MAX_BATCH_BYTES = MAX_QUEUED_BYTES // (4 * (THREAD_COUNT + 1))


class ImageResult(NamedTuple):
    """The result for one image, in its pixels."""

    detections: Detections  # By descending score, before any threshold.
    proposals: np.ndarray  # (P, 4), of all views.
    tile_size: int | None  # None if the image was only resized whole.


def detect_arrays(
    model: FewShotRCNN, info: ModelInfo, images: Iterable[np.ndarray], *, tile: TileOption = "auto"
) -> Iterator[ImageResult]:
    """Detect objects in a stream of images, with bounded memory. Several threads may share one model.

    Args:
        model: The detector.
        info: Its metadata.
        images: (H, W, 3) uint8 RGB arrays, consumed lazily. On a GPU, views of equal shape are batched.
        tile: The side of a tile in image pixels, "off" for whole images, or "auto" to choose for each image.

    Returns:
        An iterator with one result for each image, in order.
    """
    validate_tile_option(tile)

    def resize_batch(batch: Sequence[np.ndarray]) -> tuple[Sequence[np.ndarray], list[Example]]:
        return batch, [build_inference_example(pixels, info.test_size) for pixels in batch]

    def detect_batch(resized: tuple[Sequence[np.ndarray], list[Example]]) -> list[ImageResult]:
        pairs = zip(resized[0], detect_views(model, info, resized[1]), strict=True)
        return [_detect_in_tiles(model, info, pixels, whole, tile) for pixels, whole in pairs]

    def detect_groups() -> Iterator[list[ImageResult]]:
        for is_large, group in groupby(images, lambda pixels: pixels.nbytes > MAX_BATCH_BYTES):
            if is_large:
                yield from map(lambda pixels: detect_batch(resize_batch([pixels])), group)
                continue
            batches = _split_into_batches(group, get_batch_size(model.device))
            first_batches = list(islice(batches, 2))
            if len(first_batches) == 1:  # It gets all intra-op threads.
                yield detect_batch(resize_batch(first_batches[0]))
            else:
                resized = prefetch_map(resize_batch, chain(first_batches, batches))
                yield from parallel_map(detect_batch, resized, model.device)

    return chain.from_iterable(detect_groups())


def _split_into_batches(images: Iterable[np.ndarray], batch_size: int) -> Iterator[list[np.ndarray]]:
    batch: list[np.ndarray] = []
    for pixels in images:
        batch.append(pixels)
        if len(batch) == batch_size or sum(image.nbytes for image in batch) > MAX_BATCH_BYTES / 2:
            yield batch
            batch = []
    if batch:
        yield batch


def _is_blank(pixels: np.ndarray, window: np.ndarray) -> bool:
    """Return whether a window has a single color, like the margin of an orthophoto."""
    x1, y1, x2, y2 = window.tolist()
    color = tuple(pixels[y1, x1].tolist())
    return bool(cv2.inRange(pixels[y1:y2, x1:x2], color, color).all())


def _detect_in_tiles(
    model: FewShotRCNN, info: ModelInfo, pixels: np.ndarray, whole: ViewResult, tile: TileOption
) -> ImageResult:
    """Return `whole`, the result of the resized image, merged with that of any tiles."""
    height, width = pixels.shape[:2]
    long_side = max(height, width)
    if isinstance(tile, str):
        tile = choose_tile_size(model, info, pixels, whole.detections) if tile == "auto" else long_side
    if tile >= long_side:
        return ImageResult(whole.detections, whole.proposals, None)

    levels = list_pyramid_levels(long_side, int(tile))
    tiles = [(size, window) for size in levels[:-1] for window in compute_tile_windows(width, height, size)]
    tiles = [(size, window) for size, window in tiles if not _is_blank(pixels, window)]

    def detect_tiles(batch: Sequence[tuple[int, np.ndarray]]) -> list[ViewResult]:
        examples = [build_window_example(pixels, window, size, info.test_size) for size, window in batch]
        return detect_views(model, info, examples)

    batches = batched(track_progress(tiles, "Tiles", "tile"), get_batch_size(model.device), strict=False)
    results = [*chain.from_iterable(parallel_map(detect_tiles, batches, model.device)), whole]
    tiles.append((long_side, np.array([0, 0, width, height])))
    # Each level contributes the objects that are too large to be whole in every tile of the level below.
    min_sides = dict(zip(levels, [0, *(OVERLAP * size for size in levels)], strict=False))
    views, proposals = [], []
    for (size, window), ((boxes, scores, labels), view_proposals) in zip(tiles, results, strict=True):
        offset = np.tile(window[:2], 2).astype(np.float32)
        keep = (boxes[:, 2:] - boxes[:, :2]).max(1) >= min_sides[size]
        views.append(
            View(window, Detections(boxes[keep] + offset, scores[keep], labels[keep]), OVERLAP * size)
        )
        proposals.append(view_proposals + offset)
    detections = Detections(
        *(field[: get_user_max_detections(info)] for field in merge_views(views, width, height))
    )
    return ImageResult(detections, np.concatenate(proposals), int(tile))
