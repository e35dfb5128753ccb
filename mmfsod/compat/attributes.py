"""Temporary replacement of a library's attributes, where it offers no extension point."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import getattr_static
from typing import Any


@contextmanager
def replace_attributes(owner: Any, **replacements: Any) -> Iterator[None]:
    """Within the block, the class or module `owner` has `replacements` as its attributes."""
    originals = {name: getattr_static(owner, name) for name in replacements}
    try:
        for name, value in replacements.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)
