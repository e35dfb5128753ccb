"""Write report.html: the figures that explain a run, each also as a PDF."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="RUN_DIR", type=Path, help="from train, fit, eval or benchmark")
    parser.add_argument("--against", type=Path, metavar="OTHER_RUN", help="a second run to compare with")
    parser.add_argument("--data-root", type=Path, metavar="DIR", help="default: where the run found its data")


def run(args: argparse.Namespace) -> None:
    from mmfsod.analysis.report import write_report

    print(f"Report: {write_report(args.directory, args.against, args.data_root)}")
