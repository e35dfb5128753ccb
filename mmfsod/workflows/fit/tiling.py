"""Whether `fit` trains on tiles, and of which size."""

from pathlib import Path

import numpy as np

from mmfsod.config.schema import RunConfig
from mmfsod.data.records import LabelSet
from mmfsod.data.statistics import compute_label_statistics
from mmfsod.data.tiles import MIN_TILE_SIZE, TileOption, validate_tile_option
from mmfsod.errors import UserError
from mmfsod.files import read_json
from mmfsod.inference.scale import MAX_ORDINARY_RATIO, get_learned_scale
from mmfsod.inference.views import get_square_side
from mmfsod.storage.filenames import CONFIG_FILE
from mmfsod.storage.model_file import ModelInfo
from mmfsod.workflows.fit.plan import MAX_SIDE, MAX_UPSCALING

# Box sides in pixels at the model's input: the smallest that is detected reliably, and the aim for tiles.
MIN_INPUT_BOX_SIDE, TILE_BOX_SIDE = 24, 42
# Upscaling beyond MAX_UPSCALING only serves to reach MIN_INPUT_BOX_SIDE.
MAX_TILE_UPSCALING = 2.5
# Tiles that are not this many times smaller than the image gain too little for their cost.
MIN_ZOOM = 1.5


def plan_tile_size(
    cfg: RunConfig, labels: LabelSet, tile: TileOption, old_info: ModelInfo | None
) -> int | None:
    """Return the side of the training tiles in image pixels, or None to train on whole images.

    Args:
        cfg: The run's config, with the user's overrides.
        labels: The training boxes.
        tile: The user's option.
        old_info: The model to which classes are added, whose scale the result then has.
    """
    validate_tile_option(tile)
    if tile != "auto" and cfg.tile_size:
        raise UserError("Both --tile and the config's tile_size are set. Remove one of them.")
    if not isinstance(tile, str) or cfg.tile_size:
        validate_tile_option(size := cfg.tile_size or int(tile))
        return size
    if tile == "off":
        return None

    statistics = compute_label_statistics(labels)
    image_side, box_fraction = statistics["image_sides"][0], min(statistics["relative_box_sides"].values())
    # A small `test_size` is the user's trade of accuracy for time, which tiles would undo.
    is_too_small = box_fraction * max(cfg.test_size["long_side"], MAX_SIDE) < MIN_INPUT_BOX_SIDE
    if old_info:
        learned = get_learned_scale(old_info)
        is_larger = learned and image_side > MAX_ORDINARY_RATIO * learned.image_side
        return learned.tile_size if learned and (learned.is_tiled or (is_too_small and is_larger)) else None
    if not is_too_small:
        return None
    box_side = box_fraction * image_side
    max_factor = np.clip(MIN_INPUT_BOX_SIDE / box_side, MAX_UPSCALING, MAX_TILE_UPSCALING)
    size = max(
        MIN_TILE_SIZE, round(get_square_side(cfg.test_size) / min(TILE_BOX_SIDE / box_side, max_factor))
    )
    return size if image_side >= MIN_ZOOM * size else None


def is_untiled_run(directory: Path) -> bool:
    """Return whether `directory` has a config without `tile_size`, whose run used whole images."""
    content = read_json(directory / CONFIG_FILE) if (directory / CONFIG_FILE).is_file() else None
    return isinstance(content, dict) and "tile_size" not in content
