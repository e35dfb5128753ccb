"""Run recipes over splits, shots and seeds, and print a paper's table.

A missing base model is trained first. Run the same command again to resume, or with more splits, shots or
seeds to extend the table. --cfg-options apply to both stages; start a key with `base.` or `finetune.` for
one.
"""

import argparse
from pathlib import Path

from mmfsod.cli import _options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipes", metavar="RECIPE", nargs="+", help="later ones are compared with the first")
    parser.add_argument("--splits", type=int, nargs="+", help="VOC splits (default: 1 2 3)")
    parser.add_argument("--shots", type=int, nargs="+", metavar="K", help="default: 1 2 3 5 10; COCO 10 30")
    parser.add_argument(
        "--seeds", type=int, nargs="+", metavar="N", help="sample shots (default: official lists)"
    )
    parser.add_argument("--out", type=Path, default=Path("work_dirs/benchmark"), metavar="DIR")
    parser.add_argument("--resume", action="store_true", help="a benchmark always resumes")
    _options.add_training_options(parser)
    _options.add_run_options(parser)


def run(args: argparse.Namespace) -> None:
    is_main = _options.initialize_distributed(args)
    from mmfsod.evaluation.tables import render_text
    from mmfsod.workflows.benchmark import plan_experiments, run_experiments

    experiments = plan_experiments(
        args.recipes, args.splits, args.shots, args.seeds, _options.parse_overrides(args), args.out
    )
    results = run_experiments(experiments, args.out)
    if is_main:
        print(render_text(results))
        print(f"Wrote results.json, .md, .csv and .tex. For figures: mmfsod report {args.out}")
