"""Choose K boxes per class, and save them as COCO JSON.

VOC and COCO take their official lists unless --seed or --lists is given. Other data is sampled with seed 0.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="VOCdevkit, coco, a data root, or your data")
    parser.add_argument("--shots", type=int, required=True, metavar="K", help="boxes per class")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--seed", type=int, metavar="N", help="sample the shots with this seed")
    source.add_argument("--lists", type=Path, metavar="DIR", help="directory of VOC or COCO shot lists")
    parser.add_argument("--images", type=Path, metavar="DIR", help="your images, if apart from their labels")
    parser.add_argument("--classes", nargs="+", action="extend", metavar="NAME", help="only these classes")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")


def run(args: argparse.Namespace) -> None:
    from mmfsod.data.benchmarks import find_benchmark
    from mmfsod.data.class_filter import filter_labels, resolve_classes
    from mmfsod.data.formats import load_dataset
    from mmfsod.data.records import LabelSet
    from mmfsod.data.shots import sample_shots, save_shots
    from mmfsod.errors import UserError

    if not args.images and (benchmark := find_benchmark(args.data)):
        shots = benchmark.shots(args.shots, args.seed, args.lists)
        source = benchmark.protocol["train"]
        shots = filter_labels(shots, resolve_classes(args.classes, shots.classes))
        shots = LabelSet(shots.classes, [record for record in shots.records if record.boxes])
    elif args.lists:
        raise UserError(
            f"--lists is for PASCAL VOC, or COCO with its 5k test set; {args.data} is read as neither. "
            "Check the path, or sample shots with --seed."
        )
    else:
        labels = load_dataset(args.data, args.images).training_part()
        labels = filter_labels(labels, resolve_classes(args.classes, labels.classes))
        shots, source = sample_shots(labels, args.shots, args.seed or 0), args.data
    save_shots(args.out, shots)
    boxes = sum(len(record.boxes) for record in shots.records)
    print(f"{args.out}: {boxes} boxes, {len(shots.classes)} classes, {len(shots.records)} images of {source}")
