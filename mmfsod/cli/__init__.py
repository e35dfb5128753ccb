"""The `mmfsod` command.

Each public module here is one command: its docstring is the help, `add_arguments(parser)` declares the
options and `run(args)` does the work. Heavy imports stay inside `run`, so that `--help` loads no torch.
"""

import argparse
import importlib
import logging
import pkgutil
import sys
from collections.abc import Sequence

from mmfsod import __version__, keep_freed_memory
from mmfsod.cli import _options
from mmfsod.cli._streams import guard_standard_streams
from mmfsod.errors import UserError

# All other commands build or load a model, and so take --custom-imports.
COMMANDS_WITHOUT_MODELS = ("inspect", "prepare", "recipes", "shots")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser, with one subcommand for each public module of this package."""
    parser = argparse.ArgumentParser(prog="mmfsod", description="Few-shot object detection.")
    parser.add_argument("--version", action="version", version=f"mmfsod {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_")):
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        if name not in COMMANDS_WITHOUT_MODELS:
            _options.add_plugin_option(command)
        command.set_defaults(run=module.run)
    return parser


@guard_standard_streams()
def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    args = build_parser().parse_args(argv)
    keep_freed_memory()
    logger = logging.getLogger("mmfsod")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    try:
        _options.import_custom_modules(args)
        status = args.run(args) or 0
    except (UserError, OSError) as error:
        print(f"mmfsod: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if "launcher" in args:
        from mmfsod.compat.distributed import leave_process_group_at_exit

        leave_process_group_at_exit()
    return status
