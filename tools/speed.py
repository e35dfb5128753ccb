"""Time mmfsod against stock MMDetection 3.3 on VOC 2007 images. docs/performance.md gives the method.

    python tools/speed.py --data-root data --quick --out speed.json

Writes one JSON array of rows, and prints them as Markdown tables.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import mmfsod.compat  # noqa: F401  # isort: skip
from speed_jobs import (
    backbone_rate,
    coco_eval,
    frozen_finetune,
    inference,
    method_cost,
    predict_directory,
    train_step,
)
from speed_jobs.rows import Row, format_markdown
from speed_jobs.workload import Workload

from mmfsod.errors import UserError
from mmfsod.files import write_json

JOBS = {
    "train-step": train_step.run_job,
    "inference": inference.run_job,
    "frozen-finetune": frozen_finetune.run_job,
    "coco-eval": coco_eval.run_job,
    "method-cost": method_cost.run_job,
    "predict-folder": predict_directory.run_job,
    "backbone-rate": backbone_rate.run_job,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-root", type=Path, metavar="DIR", required=True, help="parent of VOCdevkit/")
    parser.add_argument("--out", type=Path, metavar="FILE", required=True, help="rewritten after each row")
    parser.add_argument("--quick", action="store_true", help="fewer rounds and smaller training images")
    parser.add_argument("--random-weights", action="store_true", help="download no pretrained backbone")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="default: all")
    args = parser.parse_args(arguments)

    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as temp_dir:
        workload = Workload.prepare(args.data_root, Path(temp_dir), args.quick, args.random_weights)
        for job in args.jobs:
            print(f"Timing {job}", file=sys.stderr)
            for row in JOBS[job](workload):
                rows.append({"job": job, **row})
                write_json(args.out, rows)
    print(format_markdown(rows))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"speed.py: error: {error}")
