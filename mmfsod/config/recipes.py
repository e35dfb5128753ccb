"""The shipped configs, found by name. Nothing here imports torch."""

import ast
import difflib
from pathlib import Path

from mmfsod.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONFIG_DIRECTORY = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def list_recipes() -> dict[str, Path]:
    """Return the config file of each recipe, by name."""
    paths = sorted(CONFIG_DIRECTORY.rglob("*.py"), key=lambda path: path.stem)
    # configs/mmdet is for MMDetection's runner.
    return {p.stem: p for p in paths if {"_base_", "mmdet"}.isdisjoint(p.relative_to(CONFIG_DIRECTORY).parts)}


def find_config(name: str | Path, relative_to: Path = Path()) -> Path:
    """Return the file for a recipe's name, or for a path under `relative_to` or the shipped configs."""
    for path in (relative_to / name, CONFIG_DIRECTORY / name):
        if path.is_file():
            return path
    recipes = list_recipes()
    if str(name) in recipes:
        return recipes[str(name)]
    matches = difflib.get_close_matches(Path(name).stem, recipes, n=1)
    hint = f" Did you mean {matches[0]}?" if matches else ""
    raise UserError(f"{name} is neither a config file nor a recipe.{hint} `mmfsod recipes` lists them.")


def read_recipe_summary(path: Path) -> str:
    """Return the first line of a config file's docstring."""
    return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
