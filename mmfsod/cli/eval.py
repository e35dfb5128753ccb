"""Score a model on annotated images: AP, proposal recall and confusions for each class."""

import argparse
from pathlib import Path

from mmfsod.cli._inference import add_inference_options, format_tiling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a model.safetensors, or its directory")
    parser.add_argument("data", type=Path, metavar="DATA", help="a data set's directory, or one subset")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: the model's directory")
    parser.add_argument("--images", type=Path, metavar="DIR", help="the image directory, if separate")
    parser.add_argument("--part", metavar="NAME", help="default: test, else val, else the only subset")
    add_inference_options(parser, "score only these classes")


def run(args: argparse.Namespace) -> None:
    from mmfsod.api import FewShotDetector
    from mmfsod.evaluation import format_metrics
    from mmfsod.evaluation.coco import MAX_DETECTIONS
    from mmfsod.evaluation.diagnosis import format_diagnosis
    from mmfsod.evaluation.thresholds import format_threshold_metrics

    detector = FewShotDetector.load(args.model, device=args.device)
    out = args.out or detector.path.parent
    metrics = detector.evaluate(
        args.data, out, images=args.images, part=args.part, tile=args.tile, classes=args.classes
    )
    overlap_note = f", {metrics['trained_on']} of them trained on" if metrics["trained_on"] else ""
    print(f"Subset {metrics['part']!r} of {args.data}: {metrics['images']} images{overlap_note}")
    if metrics["assumed_empty"]:
        print(f"{metrics['assumed_empty']} of the images have no labels, and are scored as empty.")
    print(format_tiling(metrics["tiling"]))
    limit = metrics["max_detections"]
    origin = (
        "COCO's limit"
        if limit == MAX_DETECTIONS
        else f"raised from COCO's {MAX_DETECTIONS} for crowded images"
    )
    print(f"AP scores each class's best {limit} detections in an image ({origin}).")
    print(format_metrics(metrics), format_diagnosis(metrics), format_threshold_metrics(metrics), sep="\n\n")
    print(f"Wrote metrics.json, predictions.json and test_labels.json to {out}")
