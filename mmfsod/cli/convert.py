"""Import a base detector from MMDetection's Faster R-CNN or from imTED.

No code in the checkpoint is run. Fine-tune the result with `mmfsod train RECIPE --base DIR`.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a .pth file")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets model.safetensors")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="its config, if it records none; this is run"
    )
    parser.add_argument("--classes", nargs="+", default=(), metavar="NAME", help="in the order of its labels")


def run(args: argparse.Namespace) -> None:
    from mmfsod.workflows.convert import convert

    print(f"Model: {convert(args.checkpoint, args.out, args.config, args.classes)}")
