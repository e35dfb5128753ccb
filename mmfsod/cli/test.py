"""Score a model on its benchmark's test set.

The model file defines the network; CONFIG gives the data. --cfg-options may change either, and your
config file may change test_size and model.test_cfg.
"""

import argparse
from pathlib import Path

from mmfsod.cli import _options
from mmfsod.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a recipe's name or a config file")
    parser.add_argument("model", metavar="MODEL", type=Path, help="a model.safetensors, or its directory")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="PATH",
        help="the output directory, or a .pkl file in MMDetection's format",
    )
    parser.add_argument("--work-dir", type=Path, metavar="DIR", help="default: the model's directory")
    parser.add_argument("--split", type=int, help="default: the split that the model was trained for")
    parser.add_argument(
        "--show-dir", type=Path, metavar="DIR", help="draw the detections into this directory"
    )
    _options.add_run_options(parser)


def run(args: argparse.Namespace) -> None:
    is_main = _options.initialize_distributed(args)
    from mmfsod.evaluation import format_metrics
    from mmfsod.storage.model_file import find_model_file
    from mmfsod.workflows.test import run_test

    path = find_model_file(args.model)
    pickle_path = args.out if args.out and args.out.suffix.lower() in (".pkl", ".pickle") else None
    if args.out and args.work_dir and not pickle_path and args.out != args.work_dir:
        raise UserError("--out and --work-dir both name the output directory. Give one of them.")
    output_directory = args.work_dir or (None if pickle_path else args.out) or path.parent
    overrides = _options.parse_overrides(args)
    metrics = run_test(args.config, path, output_directory, overrides, args.show_dir, pickle_path)
    if is_main:
        print(f"{format_metrics(metrics)}\nWrote metrics.json and predictions.json to {output_directory}")
        if pickle_path:
            print(f"Wrote {pickle_path}")
