"""Synthetic scenes of colored shapes, on which a detector trains in seconds."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmfsod.data.formats.coco import write_coco_json
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.files import atomic_path

IMAGE_SIZE = 288
SUBSET_SIZES = {"train": 240, "test": 80}


def _make_polygon(vertex_count: int, inner_radius: float = 1.0) -> np.ndarray:
    """Return (`vertex_count`, 2) polygon vertices whose radius alternates between 1 and `inner_radius`."""
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    radii = np.resize([1.0, inner_radius], vertex_count)
    return np.stack([np.sin(angles), -np.cos(angles)], 1) * radii[:, None]


_HALF_CROSS = np.array([(-1, -3), (1, -3), (1, -1), (3, -1), (3, 1), (1, 1)])
# Polygon and mean hue by class. The last two have the hues of the first two, so that shape matters.
SHAPES = {
    "circle": (_make_polygon(40), 0.0),
    "square": (np.array([(0, 0), (1, 0), (1, 1), (0, 1)]), 0.62),
    "triangle": (_make_polygon(3), 0.33),
    "diamond": (_make_polygon(4), 0.8),
    "star": (_make_polygon(10, inner_radius=0.55), 0.06),
    "cross": (np.concatenate([_HALF_CROSS, -_HALF_CROSS]), 0.56),
}
CLASS_PROBABILITIES = (0.21, 0.21, 0.21, 0.21, 0.08, 0.08)


def generate_scene(rng: np.random.Generator) -> tuple[Image.Image, tuple[Box, ...]]:
    """Return an image of one to four disjoint shapes on a noisy background, and their boxes."""
    background = rng.uniform(40, 110, (6, 6, 1)) + rng.uniform(-12, 12, (6, 6, 3))
    image = Image.fromarray(background.astype(np.uint8)).resize((IMAGE_SIZE,) * 2, Image.Resampling.BILINEAR)
    boxes: list[Box] = []
    for _ in range(12):
        size = rng.uniform(0.2, 0.42) * IMAGE_SIZE * rng.uniform(0.88, 1.12, 2)
        corner = rng.uniform(0, IMAGE_SIZE - size)
        x1, y1, x2, y2 = *corner.tolist(), *(corner + size).tolist()
        box = Box(str(rng.choice(list(SHAPES), p=CLASS_PROBABILITIES)), x1, y1, x2, y2)
        if len(boxes) < 4 and all(_are_disjoint(box, other) for other in boxes):
            polygon, hue = SHAPES[box.label]
            points = corner + size * (polygon - polygon.min(0)) / np.ptp(polygon, axis=0)
            color = colorsys.hsv_to_rgb((hue + rng.uniform(-0.05, 0.05)) % 1, *rng.uniform(0.7, 1, 2))
            ImageDraw.Draw(image).polygon(points.ravel().tolist(), tuple(int(255 * c) for c in color))
            boxes.append(box)
    return image, tuple(boxes)


def _are_disjoint(a: Box, b: Box) -> bool:
    return a.x2 < b.x1 or b.x2 < a.x1 or a.y2 < b.y1 or b.y2 < a.y1


def write_scenes(directory: Path) -> None:
    """Write train.json and test.json in COCO format, with their images. Existing subsets are skipped."""
    for seed, (subset, count) in enumerate(SUBSET_SIZES.items()):
        if (directory / f"{subset}.json").exists():
            continue
        rng, records = np.random.default_rng(seed), []
        for index in range(count):
            (image, boxes), name = generate_scene(rng), f"images/{subset}{index:03}.jpg"
            with atomic_path(directory / name, durable=False) as partial_path:
                image.save(partial_path, quality=90)
            records.append(Record(name, directory / name, IMAGE_SIZE, IMAGE_SIZE, boxes))
        write_coco_json(directory / f"{subset}.json", LabelSet(tuple(SHAPES), records))
