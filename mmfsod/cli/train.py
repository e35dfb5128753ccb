"""Train one stage of a recipe: base training, or K-shot fine-tuning."""

import argparse
from pathlib import Path

from mmfsod.cli import _options
from mmfsod.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a recipe's name or a config file")
    parser.add_argument("--work-dir", type=Path, metavar="DIR", help="default: a directory in work_dirs/")
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="PATH",
        help="continue from the last checkpoint, if any, or from this run directory or checkpoint.pt; "
        "with a higher schedule.steps, extend a finished run",
    )
    parser.add_argument("--split", type=int, help="VOC's base/novel split: 1, 2 or 3")
    parser.add_argument("--shots", type=int, metavar="K", help="boxes per class")
    parser.add_argument(
        "--seed", type=int, metavar="N", help="sample new shots, instead of the official lists"
    )
    _options.add_training_options(parser)
    _options.add_run_options(parser)


def run(args: argparse.Namespace) -> None:
    is_main = _options.initialize_distributed(args)
    from mmfsod.config.loader import load_config
    from mmfsod.data.benchmarks import load_benchmark
    from mmfsod.engine.resuming import find_resumed_directory
    from mmfsod.engine.train import train
    from mmfsod.storage.filenames import CONFIG_FILE

    resume: bool | Path = bool(args.resume) if args.resume in (None, "auto") else Path(args.resume)
    if args.config is None and isinstance(resume, Path) and not (resume.is_dir() or resume.suffix == ".pt"):
        args.config, resume = args.resume, True  # `--resume CONFIG`: the flag took the positional argument.
    overrides = _options.parse_overrides(args, work_dir="work_dir", shots="shots.k", seed="shots.seed")
    if isinstance(resume, Path):
        resumed_directory = find_resumed_directory(resume)
        args.config = args.config or resumed_directory / CONFIG_FILE
        if (resumed_directory / CONFIG_FILE).is_file():
            overrides.setdefault("work_dir", str(resumed_directory))
    if args.config is None:
        raise UserError("train needs CONFIG: a recipe's name or a config file. `mmfsod recipes` lists them.")
    cfg = load_config(args.config, overrides)
    for flag in ("base", "shots", "seed", "lists"):
        if cfg.stage == "base" and getattr(args, flag) is not None:
            hint = " The seed of weights and batches is --train-seed." if flag == "seed" else ""
            raise UserError(
                f"--{flag} is for fine-tuning, and {args.config} is a base stage. Leave it out.{hint}"
            )
    model = train(cfg, load_benchmark(cfg.data), resume, extend=True)
    if is_main:
        print(f"Model: {model}")
