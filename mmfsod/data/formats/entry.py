"""What a label file states about one image, before the image is opened."""

from enum import Enum, auto
from typing import NamedTuple

from mmfsod.data.records import Record


class Coordinates(Enum):
    """The coordinate system of an entry's boxes."""

    RELATIVE = auto()  # fractions of the upright image
    UPRIGHT = auto()  # pixels after EXIF orientation, whichever size is declared
    DECLARED = auto()  # pixels before or after EXIF orientation; the declared size may tell which


class Emptiness(Enum):
    """What it means if an entry has no box."""

    NEGATIVE = auto()  # the annotator found no object
    AMBIGUOUS = auto()  # the format writes negatives and unlabeled images alike
    MISSING = auto()  # there is no label file, which YOLO evaluates as a negative


class Entry(NamedTuple):
    """One image of a label file. `subset` is set if the entry itself names train, val or test."""

    record: Record
    coordinates: Coordinates = Coordinates.DECLARED
    emptiness: Emptiness = Emptiness.NEGATIVE
    subset: str | None = None


class Export(NamedTuple):
    """A label file that covers many images. `unlabeled` names those that it marks as not annotated."""

    classes: tuple[str, ...]
    entries: list[Entry]
    unlabeled: tuple[str, ...] = ()
