"""The geometry of tiles. A window is (x1, y1, x2, y2) in image pixels."""

import math
from numbers import Integral
from typing import Literal

import numpy as np

from mmfsod.errors import UserError

type TileOption = int | Literal["auto", "off"]

MIN_TILE_SIZE = 32
# The fraction of a tile's side that its neighbor also covers. A smaller object is whole in some tile.
OVERLAP = 0.2
# Each pyramid level has tiles this many times larger than the level below.
LEVEL_RATIO = 4


def validate_tile_option(tile: object) -> None:
    """Raise `UserError` unless `tile` is a `TileOption`."""
    if tile not in ("auto", "off") and not (isinstance(tile, Integral) and int(tile) >= MIN_TILE_SIZE):
        raise UserError(
            f"The tile size is {tile!r}; expected auto, off, or a number of pixels from {MIN_TILE_SIZE} up."
        )


def compute_tile_windows(width: int, height: int, tile_size: int) -> np.ndarray:
    """Cover an image with the fewest overlapping tiles of equal shape, no side above `tile_size`.

    Returns:
        (T, 4) integer windows in row-major order.
    """
    overlap = round(OVERLAP * tile_size)

    def split_axis(length: int) -> list[tuple[int, int]]:
        count = max(1, math.ceil((length - overlap) / (tile_size - overlap)))
        side = math.ceil((length + (count - 1) * overlap) / count)
        return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int)]

    return np.array([(x1, y1, x2, y2) for y1, y2 in split_axis(height) for x1, x2 in split_axis(width)])


def list_pyramid_levels(long_side: int, tile_size: int) -> list[int]:
    """Return the tile size of each level, ascending. The last level is the whole image, `long_side`."""
    if tile_size >= long_side:
        return [long_side]
    # A level that is almost the whole image would add nothing.
    next_size = LEVEL_RATIO * tile_size if 1.5 * LEVEL_RATIO * tile_size < long_side else long_side
    return [tile_size, *list_pyramid_levels(long_side, next_size)]
