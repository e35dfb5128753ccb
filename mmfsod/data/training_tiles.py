"""Cutting labeled images into the tiles that `fit` trains on."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from mmfsod.data.records import LabelSet, Record, boxes_to_xyxy
from mmfsod.data.tiles import LEVEL_RATIO, OVERLAP, compute_tile_windows, list_pyramid_levels
from mmfsod.data.training_set import read_record_image
from mmfsod.data.transforms import ResizeTo

# A box with a smaller fraction of its area inside a tile is omitted from that tile.
MIN_VISIBLE_FRACTION = 0.3
# The number of tiles without a box, for each tile with one.
EMPTY_TILE_RATIO = 0.25


def cut_training_tiles(labels: LabelSet, tile_size: int, max_side: int, directory: Path) -> LabelSet:
    """Write the tiles to train on as 8-bit images.

    Every box is whole in at least one tile: of `tile_size` or, if it is larger, of a coarser level.

    Args:
        labels: The images, with their value ranges attached. One that fits into a tile is used as it is.
        tile_size: The side of a tile in image pixels.
        max_side: The model's input size, to which a larger tile is reduced.
        directory: An existing directory for the tile files, which must outlive the result.

    Returns:
        The tiles, with boxes in tile coordinates.
    """
    tiles: list[Record] = []
    for record in labels.records:
        if max(record.width, record.height) <= tile_size:
            tiles.append(record)
            continue
        pixels = read_record_image(record)
        for window, indices in _select_training_windows(record, tile_size):
            x1, y1, x2, y2 = window.tolist()
            sources = [record.boxes[index] for index in indices]
            corners = boxes_to_xyxy(sources).clip([x1, y1] * 2, [x2, y2] * 2) - [x1, y1] * 2
            resize = ResizeTo(min(max_side, max(x2 - x1, y2 - y1)))
            tile = resize({"img": pixels[y1:y2, x1:x2], "gt_bboxes": corners})
            pairs = zip(sources, tile["gt_bboxes"].tolist(), strict=True)
            boxes = tuple(box._replace(x1=x1, y1=y1, x2=x2, y2=y2) for box, (x1, y1, x2, y2) in pairs)
            path, (height, width) = directory / f"{len(tiles)}.png", tile["img_shape"]
            Image.fromarray(tile["img"]).save(path, compress_level=1)
            tiles.append(Record(f"{record.name}/tile_{x1}_{y1}_{x2}_{y2}", path, width, height, boxes))
    return LabelSet(labels.classes, tiles)


def count_training_tiles(labels: LabelSet, tile_size: int) -> int:
    """Return the number of records that `cut_training_tiles` gives, without reading an image."""
    large_records = [record for record in labels.records if max(record.width, record.height) > tile_size]
    window_count = sum(1 for record in large_records for _ in _select_training_windows(record, tile_size))
    return len(labels.records) - len(large_records) + window_count


def _select_training_windows(record: Record, tile_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield windows and their boxes' indices until every box is whole in one, and then a few empty ones."""
    image_size = np.array([record.width, record.height])
    boxes = boxes_to_xyxy(record.boxes).clip(0, np.tile(image_size, 2))
    long_sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
    is_covered = np.zeros(len(boxes), bool)
    window_count = 0
    for level_size in list_pyramid_levels(int(image_size.max()), tile_size):
        shape = np.minimum(level_size, image_size)
        # On a coarser level, small objects are too small to learn from.
        is_visible = long_sides > (0 if level_size <= tile_size else OVERLAP * level_size / LEVEL_RATIO / 2)
        for index in np.lexsort((boxes[:, 0], boxes[:, 1] // (level_size / 2))):
            if is_covered[index] or long_sides[index] > level_size:
                continue
            # Boxes are visited in rows of half a tile, from the left, so those to the left are covered.
            free_space = shape - (boxes[index, 2:] - boxes[index, :2])
            margin = np.minimum([0.1 * level_size, level_size], free_space / 2)
            corner = (boxes[index, :2] - margin).clip(0, image_size - shape).astype(int)
            window = np.concatenate([corner, corner + shape])
            fractions = _compute_visible_fractions(boxes, window)
            is_covered |= (fractions > 0.99) & is_visible
            is_covered[index] = True
            window_count += 1
            yield window, np.flatnonzero((fractions >= MIN_VISIBLE_FRACTION) & is_visible)
    grid = compute_tile_windows(record.width, record.height, tile_size)
    empty_windows = [window for window in grid if not _compute_visible_fractions(boxes, window).any()]
    empty_count = math.ceil(EMPTY_TILE_RATIO * window_count) or 1
    for index in np.random.default_rng(0).permutation(len(empty_windows))[:empty_count]:
        yield empty_windows[index], np.empty(0, int)


def _compute_visible_fractions(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    clipped = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
    visible_areas, areas = ((xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1) for xyxy in (clipped, boxes))
    return visible_areas / np.maximum(areas, 1e-9)
