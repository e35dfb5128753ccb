"""Train a detector from your labeled images.

DATA is a directory or label file in COCO, VOC, YOLO or LabelMe format. It sets resolution and schedule.
"""

import argparse
import shlex
from pathlib import Path

from mmfsod.cli import _options
from mmfsod.cli._inference import add_inference_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="a data set's directory, or one subset of it")
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="the directory for the model")
    parser.add_argument("--images", type=Path, metavar="DIR", help="the image directory, if it is separate")
    parser.add_argument("--part", metavar="NAME", help="default: the training subset")
    parser.add_argument("--shots", type=int, metavar="K", help="up to K boxes per class (default: all)")
    parser.add_argument("--seed", type=int, metavar="N", default=0, help="seed of the shots and of training")
    parser.add_argument("--add-to", type=Path, metavar="MODEL", help="add DATA's classes to this model's")
    parser.add_argument("--recipe", metavar="NAME", help="another recipe, or a config file")
    parser.add_argument("--base", type=Path, metavar="MODEL", help="start from this base model")
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint, if any")
    add_inference_options(parser, "learn only these classes")
    _options.add_override_option(parser)


def run(args: argparse.Namespace) -> None:
    from mmfsod.api import FewShotDetector

    detector = FewShotDetector.fit(
        args.data,
        args.out,
        images=args.images,
        part=args.part,
        shots=args.shots,
        seed=args.seed,
        recipe=args.recipe,
        base=args.base,
        add_to=args.add_to,
        overrides=dict(map(_options.parse_option, args.cfg_options)),
        resume=args.resume,
        classes=args.classes,
        tile=args.tile,
        device=args.device,
    )
    out = shlex.quote(str(args.out))
    data = shlex.join(map(str, [args.data, *(["--images", args.images] if args.images else [])]))
    print(f"{detector.summary}\nModel: {detector.path}")
    if detector.has_held_out_data:
        print(f"For scores and a report: mmfsod eval {out} {data} && mmfsod report {out}")
    else:
        print("For scores and a report, give labels of images that it was not trained on:")
        print(f"  mmfsod eval {out} HELD_OUT_LABELS && mmfsod report {out}")
