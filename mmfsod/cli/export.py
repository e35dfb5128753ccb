"""Write a model as one ONNX file, with resizing and post-processing inside."""

import argparse
import re
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a model.safetensors, or its directory")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: model.onnx beside the model")
    parser.add_argument(
        "--precision", choices=["fp32", "fp16", "int8"], default="fp32", help="of the weights (default: fp32)"
    )
    parser.add_argument(
        "--size", type=_parse_size, metavar="WIDTHxHEIGHT", help="accept only this image size (default: any)"
    )
    parser.add_argument(
        "--images",
        type=Path,
        metavar="SOURCE",
        help="images to check fp16 or int8 on (default: training images)",
    )


def run(args: argparse.Namespace) -> None:
    from mmfsod.inference.onnx_export import export_onnx

    print(f"Wrote {export_onnx(args.model, args.out, args.precision, args.size, args.images)}")
    width, height = args.size or ("width", "height")
    print(f"Input: image, uint8 RGB ({height}, {width}, 3). Outputs: boxes (x1, y1, x2, y2), scores, labels.")


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1280x720, or 640 for a square")
    return int(match[1]), int(match[2] or match[1])
