"""Normalizing class names, and the reserved labels that are not classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import lru_cache

from mmfsod.data.formats.repair import Problems

IGNORE_LABEL = "__ignore__"
RESERVED_LABELS = frozenset({IGNORE_LABEL, "_background_", "__background__"})
# In shorter names case often carries meaning: letters, chess pieces, chemical symbols.
MIN_MERGED_LENGTH = 3

_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


@lru_cache(maxsize=1 << 16)
def normalize_class_name(label: str) -> str:
    """Compose accents, remove invisible characters, and reduce each run of whitespace to one space."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", label).split())) or label


def find_case_variants(
    box_counts: Counter[str], declared: Collection[str], problems: Problems
) -> dict[str, str]:
    """Report the class names that differ only in case, and choose which of them to merge.

    Args:
        box_counts: The number of boxes with each label.
        declared: The names in the data set's class list, which are never renamed.
        problems: Receives one count for each variant.

    Returns:
        The most frequent spelling for each label to rename.
    """
    variants = defaultdict(list)
    for label in sorted(box_counts, key=lambda label: (label not in declared, -box_counts[label], label)):
        variants[label.casefold()].append(label)
    renames = {}
    for first, *others in variants.values():
        for label in others:
            if label in declared or len(label) < MIN_MERGED_LENGTH:
                problems.add("class names that differ only in case, kept apart", f"{label!r} and {first!r}")
            else:
                problems.add("class names that differ only in case, merged", f"{label!r} into {first!r}")
                renames[label] = first
    return renames
