"""A summary of a fitted model's training data, with warnings about likely causes of poor results."""

from contextlib import suppress
from itertools import combinations
from pathlib import Path

from mmfsod.data.formats.coco import read_coco_json
from mmfsod.data.records import LabelSet
from mmfsod.data.statistics import compute_label_statistics
from mmfsod.errors import UserError
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.storage.filenames import SHOTS_FILE
from mmfsod.storage.model_file import ModelInfo
from mmfsod.storage.provenance import STATISTICS_KEY

MIN_BOX_SIDE = 16  # Pixels at the model's input size: about one feature map location.
MAX_CLASS_SIMILARITY = 0.8
MAX_LISTED_PAIRS = 5


def summarize_model_file(model: FewShotRCNN, info: ModelInfo, model_path: Path) -> str:
    """Return the summary of a stored model.

    For a file without label statistics, they come from the run's shots.json, if it is beside the file.
    """
    labels = None
    if STATISTICS_KEY not in info.provenance and (shots_path := model_path.with_name(SHOTS_FILE)).is_file():
        with suppress(UserError):
            labels = read_coco_json(shots_path)
    is_same_run = labels and list(labels.classes) == info.classes
    return "\n".join(summarize_fit(model, info, labels if is_same_run else None))


def summarize_fit(model: FewShotRCNN, info: ModelInfo, labels: LabelSet | None = None) -> list[str]:
    """Return the summary's lines, for `labels` or else for the statistics stored in `info`."""
    provenance, side = info.provenance, info.test_size["long_side"]
    statistics = compute_label_statistics(labels) if labels else provenance.get(STATISTICS_KEY)
    steps = f" in {provenance['steps']} steps" if "steps" in provenance else ""
    lines = [f"Learned{steps}, at a long side of {side} pixels."]
    if statistics:
        counts, sides = statistics["box_counts"], statistics["relative_box_sides"]
        lines[0] += (
            f" Images: {statistics['images']} ({statistics['empty_images']} with no object). "
            f"Boxes: {sum(counts.values())}"
        )
        width = max(map(len, info.classes))
        lines += [f"  {name:<{width}}  {counts.get(name, 'kept'):>6}" for name in info.classes]
    else:
        counts = sides = {}
        lines += [f"  {name}" for name in info.classes]
    if tile_size := provenance.get("tile_size"):
        lines.insert(0, f"Tiling: trained on tiles of {tile_size} pixels.")
        side *= max(1, statistics["image_sides"][0] / tile_size) if statistics else 1
    elif "tile_size" in provenance:
        lines.insert(0, "Tiling: none, each image was resized whole.")
    if rare := [name for name, count in counts.items() if count == 1]:
        lines.append(f"Warning: only one box of {', '.join(rare)}. Label five or more, in several images.")
    if small := [name for name, fraction in sides.items() if fraction * side < MIN_BOX_SIDE]:
        lines.append(
            f"Warning: most boxes of {', '.join(small)} are under {MIN_BOX_SIDE} pixels at that size. "
            "Fit with a smaller --tile SIZE, or use images of a higher resolution."
        )
    return lines + [
        f"Warning: {first} and {second} look alike (cosine {cosine:.2f}). Label more of both, or merge them."
        for cosine, first, second in _find_similar_classes(model)[:MAX_LISTED_PAIRS]
    ]


def _find_similar_classes(model: FewShotRCNN) -> list[tuple[float, str, str]]:
    if not (scorer := model.scorer):
        return []
    directions = scorer.directions(scorer.class_means)
    cosines = (directions @ directions.T).tolist()
    pairs = ((cosines[i][j], a, b) for (i, a), (j, b) in combinations(enumerate(model.classes), 2))
    return sorted((pair for pair in pairs if pair[0] > MAX_CLASS_SIMILARITY), reverse=True)
