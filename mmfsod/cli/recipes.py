"""List the shipped recipes."""

import argparse

from mmfsod.config.recipes import list_recipes, read_recipe_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="also list the configs of single split/shot experiments"
    )


def run(args: argparse.Namespace) -> None:
    recipes = {name: path for name, path in list_recipes().items() if args.all or not name.endswith("shot")}
    width = max(map(len, recipes))
    for name, path in recipes.items():
        print(f"{name:{width}}  {read_recipe_summary(path)}".rstrip())
