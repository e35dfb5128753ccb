"""The documentation's commands parse, its recipes and tools exist, and its links resolve."""

import re
import shlex
from pathlib import Path

import pytest

from mmfsod.cli import build_parser
from mmfsod.config.recipes import list_recipes

ROOT = Path(__file__).parents[1]
PATTERNS = "README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md"
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
RECIPE = re.compile(r"\b[a-z-]+_(?:r\d+|vit-[sb]|dinov2-[sb])_(?:voc|voc07|coco|custom)(?:_base)?\b(?![/_])")
pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_page(page):
    return page.read_text(encoding="utf-8")


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_docs_commands_parse(page):
    code = "\n".join(CODE_BLOCK.findall(read_page(page))).replace("\\\n", "")
    for line in re.findall(r"^(?:\$ |\w+=\S+ )?mmfsod (.*)", code, re.MULTILINE):
        arguments = shlex.split(re.sub(r" \[--.*?\]", "", line), comments=True)
        assert build_parser().parse_args(arguments).run, line


def test_docs_named_recipes_and_tools_exist(page):
    assert set(RECIPE.findall(read_page(page))) <= set(list_recipes())
    assert all((ROOT / tool).is_file() for tool in re.findall(r"\btools/\w+\.(?:py|sh)", read_page(page)))


def test_docs_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", read_page(page))):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{file}#{anchor}"
