"""Selection of K boxes per class, by a seed or from image lists."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from mmfsod.data.formats.coco import read_coco_json, write_coco_json
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.errors import UserError

logger = logging.getLogger(__name__)

# The official VOC lists skip images with more boxes, so that one image cannot supply all shots of a class.
PREFERRED_MAX_BOXES = 3


def sample_shots(labels: LabelSet, k: int, seed: int, allow_fewer: bool = False) -> LabelSet:
    """Sample exactly `k` distinct boxes per class, excluding difficult and crowd boxes.

    An unselected object trains as background, so images are selected with all their boxes while possible:
    first those with at most `PREFERRED_MAX_BOXES`, then any. The order is a hash of `seed` and the image
    name, so it depends on neither the order of files or classes nor a library's random generator.

    Returns:
        The selected images, sorted by name, with only the selected boxes.

    Raises:
        UserError: If a class has fewer than `k` eligible boxes. With `allow_fewer`, only if it has none,
            and a smaller shortfall is logged.
    """
    validate_shot_count(k)
    remaining = dict.fromkeys(labels.classes, k)
    shuffled = sorted(labels.records, key=lambda record: _hash_name(seed, record.name))
    selected: dict[str, Record] = {}

    for max_boxes in (PREFERRED_MAX_BOXES, k * len(remaining)):
        for record in shuffled:
            if not any(remaining.values()):
                break
            if record.name in selected or any(box.crowd for box in record.boxes):
                continue
            boxes = _list_eligible_boxes(record)
            counts = Counter(box.label for box in boxes)
            if 0 < len(boxes) <= max_boxes and all(n <= remaining.get(c, 0) for c, n in counts.items()):
                selected[record.name] = record._replace(boxes=tuple(sorted(boxes)))
                remaining.update({label: remaining[label] - n for label, n in counts.items()})

    for record in shuffled:
        if record.name not in selected and (sampled := _sample_remaining(record, remaining, seed)):
            selected[record.name] = record._replace(boxes=sampled)

    if deficits := [f"{label!r} has {k - missing}" for label, missing in remaining.items() if missing]:
        summary = ", ".join(deficits[:10]) + (f", and {len(deficits) - 10} more" if deficits[10:] else "")
        message = (
            f"Too few boxes for {k} shots per class: {summary} (difficult and crowd boxes do not count)."
        )
        if not allow_fewer or k in remaining.values():
            raise UserError(
                f"{message} Lower --shots, label more, or leave these classes out with --classes."
            )
        logger.warning("%s These classes use all of their boxes.", message)
    return LabelSet(labels.classes, [selected[name] for name in sorted(selected)])


def select_listed_shots(listed: Mapping[str, Iterable[Record]], k: int) -> LabelSet:
    """Select the first `k` eligible boxes of each class, and log a warning if there are fewer.

    Args:
        listed: The images of each class's shot list, by class name.
        k: The number of boxes per class.
    """
    selected: dict[str, Record] = {}
    deficits = []
    for label, records in listed.items():
        by_name = {record.name: record for record in records}
        candidates = [(r, b) for r in by_name.values() for b in _list_eligible_boxes(r) if b.label == label]
        for record, box in candidates[:k]:
            previous_boxes = selected[record.name].boxes if record.name in selected else ()
            selected[record.name] = record._replace(boxes=tuple(sorted((*previous_boxes, box))))
        if len(candidates) < k:
            deficits.append(f"{label} has {len(candidates)}")
    if deficits:
        message = "The lists have fewer than %d shots (difficult and crowd boxes do not count): %s."
        logger.warning(message, k, ", ".join(sorted(deficits)))
    return LabelSet(tuple(listed), [selected[name] for name in sorted(selected)])


def split_into_single_boxes(labels: LabelSet) -> LabelSet:
    """Repeat each image once per box, as TFA does. Its other objects become background."""
    records = [record._replace(boxes=(box,)) for record in labels.records for box in record.boxes]
    return LabelSet(labels.classes, records)


def save_shots(path: Path, shots: LabelSet) -> None:
    """Write `shots` as COCO JSON. An existing file is left unchanged, and must hold the same shots."""
    if not path.exists():
        write_coco_json(path, shots)
        return
    try:
        is_equal = _list_named_boxes(read_coco_json(path)) == _list_named_boxes(shots)
    except UserError:
        is_equal = False
    if not is_equal:
        raise UserError(f"{path} exists and does not hold these shots. Remove it, or choose another --out.")


def _list_eligible_boxes(record: Record) -> list[Box]:
    """Return the distinct boxes that can be shots, in file order."""
    return list(dict.fromkeys(box for box in record.boxes if has_area(box) and box.is_target))


def has_area(box: Box) -> bool:
    return box.x2 > box.x1 and box.y2 > box.y1


def validate_shot_count(k: int) -> None:
    if k < 1:
        raise UserError(f"--shots must be 1 or more, not {k}.")


def _list_named_boxes(labels: LabelSet) -> list[tuple[str, Box]]:
    return sorted((record.name, box) for record in labels.records for box in record.boxes)


def _sample_remaining(record: Record, remaining: dict[str, int], seed: int) -> tuple[Box, ...]:
    """Sample boxes of `record` for the classes with a positive count in `remaining`, and decrement it."""
    candidates = sorted(box for box in _list_eligible_boxes(record) if remaining.get(box.label))
    sampled = []
    for index in sorted(range(len(candidates)), key=lambda i: _hash_name(seed, f"{record.name}/{i}")):
        box = candidates[index]
        if remaining[box.label]:
            remaining[box.label] -= 1
            sampled.append(box)
    return tuple(sorted(sampled))


def _hash_name(seed: int, name: str) -> bytes:
    return hashlib.sha256(f"{seed}/{name}".encode(errors="surrogatepass")).digest()
