"""Detect objects in an image, a directory, a glob or a video, count them and draw them."""

import argparse
from pathlib import Path

from mmfsod.cli._inference import add_inference_options, format_tiling
from mmfsod.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a model.safetensors, or its directory")
    parser.add_argument("source", metavar="SOURCE", help="an image, a video, a directory, or a quoted glob")
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="the output directory")
    parser.add_argument("--score-thr", type=float, metavar="X", help="default: the model's threshold")
    parser.add_argument(
        "--labels", choices=["coco", "yolo", "voc"], help="also write labels for an annotation tool"
    )
    add_inference_options(parser, "report only these classes")
    drawing = parser.add_argument_group("drawings")
    drawing.add_argument("--no-draw", dest="draw", action="store_false", help="write no drawings")
    drawing.add_argument(
        "--captions", action=argparse.BooleanOptionalAction, help="default: captions, or a legend in a crowd"
    )
    drawing.add_argument("--no-scores", dest="scores", action="store_false", help="captions without scores")
    drawing.add_argument(
        "--line-width", type=int, metavar="PIXELS", help="default: from the sizes of the boxes"
    )


def run(args: argparse.Namespace) -> None:
    from mmfsod.inference.predictor import open_model
    from mmfsod.inference.streaming import resolve_score_threshold
    from mmfsod.inference.visualization import DrawingStyle
    from mmfsod.workflows.predict import predict_source

    style = DrawingStyle(args.captions, args.scores, args.line_width)
    model, info = open_model(args.model, device=args.device)
    options = dict(tile=args.tile, style=style if args.draw else None, classes=args.classes)
    score_thr = resolve_score_threshold(info, args.score_thr)
    summary = predict_source(model, info, args.source, args.out, score_thr, args.labels, **options)
    print(f"Images: {summary.images}. Boxes: {summary.boxes}.")
    width = max(map(len, summary.class_counts))
    for name, count in summary.class_counts.items():
        print(f"  {name:<{width}}  {count:>7}")
    print(format_tiling(summary.tiling))
    outputs = ["predictions.json", "counts.csv"]
    outputs += [f"labels in {args.labels}/"] * bool(args.labels) + ["the drawings"] * args.draw
    print(f"Wrote {', '.join(outputs[:-1])} and {outputs[-1]} to {args.out}")
    if summary.unreadable:
        raise UserError(
            f"Unreadable files, named above and left out in whole or in part: {len(summary.unreadable)}."
        )
