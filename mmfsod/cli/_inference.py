"""The options and output that `fit`, `predict` and `eval` have in common."""

import argparse
from collections.abc import Mapping


def add_inference_options(parser: argparse.ArgumentParser, classes_help: str) -> None:
    """Add --classes, --tile and --device."""
    parser.add_argument("--classes", nargs="+", action="extend", metavar="NAME", help=classes_help)
    parser.add_argument(
        "--tile",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="auto",
        metavar="SIZE|off",
        help="a tile's side in image pixels (default: tile where objects would be too small)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def format_tiling(image_counts: Mapping[str, int]) -> str:
    """Describe a run's tiling from its image counts by tile size, where "off" stands for whole images."""
    sizes = [int(size) for size in image_counts if size != "off"]
    if not sizes:
        return "Tiling: none, each image was resized whole."
    whole_count = image_counts.get("off", 0)
    size_range = " to ".join(map(str, sorted({min(sizes), max(sizes)})))
    total = sum(image_counts.values())
    return f"Tiling: {total - whole_count} of {total} images, in tiles of {size_range} pixels."
