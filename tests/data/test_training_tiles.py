import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmfsod.data.images import read_image
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.data.training_tiles import cut_training_tiles

RECTANGLES = st.tuples(st.integers(0, 300), st.integers(0, 200), st.integers(4, 400), st.integers(4, 200))


@settings(max_examples=25)
@given(st.lists(RECTANGLES, max_size=3))
def test_cut_training_tiles_any_boxes_are_whole_in_a_tile_and_on_their_pixels(rectangles):
    """Each box fills one color channel, which is also its label."""
    pixels, boxes = np.zeros((400, 700, 3), np.uint8), []
    for channel, (x, y, width, height) in enumerate(rectangles):
        pixels[y : y + height, x : x + width, channel] = 255
        boxes.append(Box(str(channel), x, y, x + width, y + height))
    with tempfile.TemporaryDirectory() as directory:
        Image.fromarray(pixels).save(path := Path(directory, "scene.bmp"))
        labels = LabelSet(("0", "1", "2"), [Record("scene", path, 700, 400, tuple(boxes))])
        tiles, whole_labels = cut_training_tiles(labels, 64, 128, Path(directory)).records, set()
        for tile in tiles:
            tile_pixels = read_image(tile.path)
            assert tile_pixels.shape[:2] == (tile.height, tile.width) and max(tile_pixels.shape) <= 128
            x1, y1, x2, y2 = map(int, tile.name.split("_")[1:])
            for box in tile.boxes:
                area = (box.x2 - box.x1) * (box.y2 - box.y1)
                np.testing.assert_allclose(tile_pixels[..., int(box.label)].sum() / 255, area, rtol=0.05)
                source = boxes[int(box.label)]
                if min(source.x1 - x1, source.y1 - y1, x2 - source.x2, y2 - source.y2) >= -1:
                    whole_labels.add(box.label)
    assert tiles and whole_labels == {box.label for box in boxes}
