"""Run the whole pipeline on generated scenes, offline and without a GPU.

It trains both stages with HTRPN and PDC, tests the model, draws its detections and writes a report.
A second run in the same directory resumes the first.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("work_dirs/demo"), metavar="DIR", help="default: work_dirs/demo"
    )
    parser.add_argument("--train-seed", type=int, default=0, metavar="N", help="seed of weights and batches")


def run(args: argparse.Namespace) -> None:
    from mmfsod.evaluation import format_metrics
    from mmfsod.storage.filenames import REPORT_FILE
    from mmfsod.workflows.demo import DRAWING_DIRECTORY, run_demo

    print(format_metrics(run_demo(args.out, args.train_seed)))
    print(f"Wrote model.safetensors, metrics.json and predictions.json to {args.out}")
    print(f"Drawings: {args.out / DRAWING_DIRECTORY}\nReport: {args.out / REPORT_FILE}")
