"""A few labeled scenes, and the settings of a detector small enough to fit to them within a second."""

import numpy as np
from PIL import Image

from mmfsod.data.formats.coco import write_coco_json
from mmfsod.data.records import Box, LabelSet, Record

COLORS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
TINY_VIT = {
    "model.backbone.pretrained": None,
    "model.backbone.overrides": dict(embed_dim=32, depth=1, num_heads=2),
}
QUICK = {"test_size.long_side": 112, "schedule.steps": 3, "schedule.warmup": 1, "batch.total": 2}


def write_scenes(directory, contents, classes=None, seed=0):
    """One image for each list of class names, with a square of that color for each."""
    directory.mkdir(parents=True, exist_ok=True)
    random, records = np.random.default_rng(seed), []
    for index, names in enumerate(contents):
        pixels, boxes = random.integers(100, 156, (96, 128, 3), np.uint8), []
        for position, name in enumerate(names):
            x, y = 42 * position + 2, int(random.integers(0, 56))
            pixels[y : y + 38, x : x + 38] = COLORS[name]
            boxes.append(Box(name, x, y, x + 38, y + 38))
        Image.fromarray(pixels).save(directory / f"{index}.png")
        records.append(Record(f"{index}.png", directory / f"{index}.png", 128, 96, tuple(boxes)))
    labels = LabelSet(tuple(classes or dict.fromkeys(name for names in contents for name in names)), records)
    write_coco_json(directory / "labels.json", labels)
    return labels
