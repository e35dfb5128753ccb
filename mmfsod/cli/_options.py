"""Options that several commands share, and their meaning as config overrides."""

import argparse
import ast
import logging
import os
from pathlib import Path
from typing import Any

from mmfsod.errors import UserError

FLAG_KEYS = {
    "data_root": "data.root",
    "years": "data.years",
    "split": "data.split",
    "lists": "shots.lists",
    "train_seed": "train_seed",
    "base": "base_model",
    "precision": "precision",
    "auto_scale_lr": "auto_scale_lr.enable",
    "custom_imports": "custom_imports.imports",
}


def add_override_option(parser: argparse.ArgumentParser) -> None:
    """Add `--cfg-options`."""
    parser.add_argument(
        "--cfg-options", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="config overrides"
    )


def add_plugin_option(parser: argparse.ArgumentParser) -> None:
    """Add `--custom-imports`."""
    parser.add_argument(
        "--custom-imports", nargs="+", action="extend", metavar="MODULE", help="plug-ins: names or .py files"
    )


def import_custom_modules(args: argparse.Namespace) -> None:
    """Import the modules of `--custom-imports`, if it is given."""
    if getattr(args, "custom_imports", None):
        from mmfsod.config.plugins import import_plugins
        from mmfsod.config.schema import CustomImportsConfig

        import_plugins(CustomImportsConfig(imports=args.custom_imports))


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of the commands that run on a benchmark."""
    parser.add_argument(
        "--data-root", type=Path, help="the directory with VOCdevkit/ or coco/ (default: data)"
    )
    parser.add_argument("--years", type=int, nargs="+", help="VOC years to train on (default: 2007 2012)")
    add_override_option(parser)
    parser.add_argument(
        "--amp", dest="precision", action="store_const", const="amp", help="float16 on a GPU without bfloat16"
    )
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm"],
        default="none",
        help="give slurm under srun; torchrun is detected without this",
    )
    parser.add_argument("--local-rank", "--local_rank", type=int, help="set by torch.distributed.launch")


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `train` and `benchmark` share."""
    parser.add_argument("--lists", type=Path, metavar="DIR", help="shot lists other than the official ones")
    parser.add_argument("--train-seed", type=int, metavar="N", help="seed of the weights and batches")
    parser.add_argument("--base", type=Path, metavar="MODEL", help="the base model to fine-tune")
    parser.add_argument(
        "--auto-scale-lr", action="store_const", const=True, help="scale the learning rate with batch.total"
    )


def parse_overrides(args: argparse.Namespace, **more_flags: str) -> dict[str, Any]:
    """Return config values by dotted key, from `--cfg-options`, `FLAG_KEYS` and `more_flags`."""
    result = dict(map(parse_option, args.cfg_options))
    for flag, key in (FLAG_KEYS | more_flags).items():
        if (value := getattr(args, flag, None)) is not None:
            result[key] = str(value) if isinstance(value, Path) else value
    return result


def parse_option(option: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. As in mmengine, `1,2` is a list, and only `(1,2)` is a tuple."""
    from mmengine.config import DictAction

    key, equals, text = option.partition("=")
    if not equals:
        raise UserError(f"--cfg-options takes KEY=VALUE, such as schedule.steps=100; got {option!r}.")
    try:
        items = ast.literal_eval(f"[{text}]")
        return key, items if len(items) > 1 or text.endswith(",") else ast.literal_eval(text)
    except ValueError, SyntaxError:
        return key, DictAction._parse_iterable(text)


def initialize_distributed(args: argparse.Namespace) -> bool:
    """Join the process group, if there is one, and return whether this is rank 0, which alone prints."""
    from mmfsod.compat.distributed import join_process_group

    if args.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    is_main = join_process_group(args.launcher) == 0
    if not is_main:
        logging.getLogger("mmfsod").setLevel(logging.ERROR)
    return is_main
