"""Count the images and boxes of a labeled data set, and list its problems.

DATA is a directory or label file in COCO, VOC, YOLO, LabelMe, CVAT or Label Studio format.
All subsets are counted, each image once.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmfsod.data.formats import Dataset

MAX_LISTED_FILES = 8  # for each directory
MAX_LISTED_DIRECTORIES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="a data set's directory, or one subset of it")
    parser.add_argument("--images", type=Path, metavar="DIR", help="the image directory, if it is separate")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> None:
    from mmfsod.data.formats import load_dataset
    from mmfsod.errors import UserError

    dataset = load_dataset(args.data, args.images)
    records = dataset.records
    counts = Counter(box.label for record in records for box in record.boxes)
    boxes = {name: counts[name] for name in dataset.classes}
    if args.json:
        print(json.dumps({"images": len(records), "boxes": boxes, "problems": dataset.problems}, indent=1))
        return
    subsets = ", ".join(f"{name} {len(subset)}" for name, subset in dataset.subsets.items())
    print(f"{dataset.format} labels: {len(records)} images ({subsets}), {counts.total()} boxes")
    print(*_format_class_table(dataset, boxes), sep="\n")
    crowd_count = sum(box.crowd for record in records for box in record.boxes)
    difficult_count = sum(box.difficult for record in records for box in record.boxes)
    if crowd_count or difficult_count:
        print(f"Among them: {crowd_count} crowd boxes, {difficult_count} difficult boxes")
    print("Label files:", *_describe_files(dataset.label_files), sep="\n  ")
    try:
        training = dataset.training_part().records
        print(f"Training: {len(training)} images, {sum(not r.boxes for r in training)} of them negatives")
    except UserError as error:
        print(f"Training is not possible: {error}")
    print("Problems:" if dataset.problems else "No problems found.")
    for problem in dataset.problems:
        print(f"  {problem}")


def _format_class_table(dataset: Dataset, totals: dict[str, int]) -> list[str]:
    """Return a header and, for each class, its box counts by subset and the percentiles of its box sides."""
    from mmfsod.data.statistics import compute_box_side_percentiles

    columns = [("boxes", totals)]
    if len(dataset.subsets) > 1:
        for subset, records in dataset.subsets.items():
            columns.append((subset, Counter(box.label for record in records for box in record.boxes)))
    box_sides, width = compute_box_side_percentiles(dataset.records), max(map(len, totals), default=0)
    titles = "  ".join(f"{title:>7}" for title, _ in columns)
    lines = [f"  {'':<{width}}  {titles}  side in pixels (10%, median, 90%)"]
    for name in totals:
        counts = "  ".join(f"{column[name]:>{max(7, len(title))}}" for title, column in columns)
        sides = ", ".join(f"{side:.0f}" for side in box_sides.get(name, ())) or "-"
        lines.append(f"  {name:<{width}}  {counts}  {sides}")
    return lines


def _describe_files(paths: Iterable[Path]) -> list[str]:
    """Return one line for each directory of label files."""
    names_by_directory = defaultdict(list)
    for path in paths:
        names_by_directory[path.parent].append(path.name)
    lines = []
    for directory, names in names_by_directory.items():
        shown = (
            ", ".join(names) if len(names) <= MAX_LISTED_FILES else f"{min(names)} and {len(names) - 1} more"
        )
        lines.append(f"{directory}: {shown}")
    if (omitted_count := len(lines) - MAX_LISTED_DIRECTORIES) > 0:
        lines[MAX_LISTED_DIRECTORIES:] = [f"and {omitted_count} more directories"]
    return lines
