"""A labeled data set, and the selection of its training and evaluation images."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mmfsod.data.formats.copies import find_copies
from mmfsod.data.formats.layout import parse_subset_name
from mmfsod.data.records import LabelSet, Record
from mmfsod.errors import UserError

UNNAMED_SUBSET = "all"
HELD_OUT_SUBSETS = ("test", "val")


@dataclass(frozen=True)
class Dataset:
    """The images of a data set by subset. All sets of names below hold record names.

    Attributes:
        subsets: The records of each subset.
        problems: One counted line for each type of repair or omission.
        image_errors: The error message of each unusable image.
        assumed_empty: Images that have no box only by their format's convention, and may be unlabeled.
        untrainable: Images without a label file, or whose shapes were all dropped.
        label_files: The files that the boxes were read from.
        path_selects_subset: Whether `path` names the only subset, which may then train whatever its name.
    """

    path: Path
    format: str
    classes: tuple[str, ...]
    subsets: dict[str, list[Record]]
    problems: list[str]
    image_errors: dict[str, str]
    assumed_empty: frozenset[str] = frozenset()
    untrainable: frozenset[str] = frozenset()
    label_files: tuple[Path, ...] = ()
    path_selects_subset: bool = False

    @property
    def records(self) -> list[Record]:
        """The records of all subsets, without duplicates."""
        return list({record.name: record for subset in self.subsets.values() for record in subset}.values())

    def get_subset(self, name: str, need_images: bool = True) -> LabelSet:
        """Return every image of the subset `name`. With `need_images`, an unusable one raises `UserError`."""
        return self._make_label_set(self._get_records(name), need_images)

    def count_assumed_empty(self, records: Iterable[Record]) -> int:
        """Count the `records` that are taken as empty although no label file says so."""
        return sum(record.name in self.assumed_empty for record in records)

    def training_part(self, need_images: bool = True, *, name: str | None = None) -> LabelSet:
        """Return the images to train on: none that is unlabeled, and none that is held out.

        Args:
            need_images: Whether an image that cannot be used raises `UserError`.
            name: The subset to use in place of the default. Naming val or test trains on it.
        """
        if name is None and self._training_name in HELD_OUT_SUBSETS and not self.path_selects_subset:
            raise UserError(
                f"{self.path} has no train subset, only {' and '.join(self.subsets)}. Restore its labels, "
                f"or train on held-out images by giving their path or --part {self._training_name}."
            )
        name = name or self._training_name
        records = self._get_records(name)
        subset = parse_subset_name(name) or name
        if held_out := {record.name for record in self._list_held_out(subset) + self._find_copies(subset)}:
            records = [record for record in records if record.name not in held_out]
            if not records:
                raise UserError(
                    f"Every image of the {name} subset of {self.path} is also a validation or test image. "
                    "Declare subsets that do not overlap."
                )
        excluded = self.untrainable | {record.name for record in self._find_unlabeled_majority(records)}
        return self._make_label_set([r for r in records if r.name not in excluded], need_images)

    def get_evaluation_subset(self, need_images: bool = True) -> LabelSet:
        """Return the test subset, else the validation subset, else the training subset."""
        return self.get_subset(self._evaluation_name, need_images)

    def list_training_exclusions(self) -> dict[str, list[Record]]:
        """Return the images that are excluded from the default training subset, by reason."""
        unlabeled = self._find_unlabeled_majority(self.subsets.get(self._training_name, []))
        copies = self._find_copies(self._training_name)
        return {
            "images with no annotation, too many to be negatives, left out of training": unlabeled,
            "copies of validation or test images, left out of training": copies,
        }

    @cached_property
    def _training_name(self) -> str:
        names = ("trainval", "train", UNNAMED_SUBSET, "val", "test")
        return next((name for name in names if name in self.subsets), UNNAMED_SUBSET)

    @cached_property
    def _evaluation_name(self) -> str:
        # A test subset is often published without its labels.
        labeled = (name for name in HELD_OUT_SUBSETS if any(r.boxes for r in self.subsets.get(name, ())))
        return next(labeled, self._training_name)

    def _get_records(self, name: str) -> list[Record]:
        records = self.subsets.get(parse_subset_name(name) or name)
        if records is None:
            raise UserError(f"{self.path} has no subset {name!r}, only: {', '.join(self.subsets)}.")
        if not records:
            raise UserError(f"The {name} subset of {self.path} has no labels. Restore them, or use --part.")
        return records

    def _make_label_set(self, records: list[Record], need_images: bool) -> LabelSet:
        errors = [self.image_errors[record.name] for record in records if record.name in self.image_errors]
        if errors and need_images:
            suffix = f" {len(errors)} images cannot be used in all." if errors[1:] else ""
            raise UserError(errors[0] + suffix)
        return LabelSet(self.classes, records)

    def _list_held_out(self, name: str) -> list[Record]:
        """List the images that must not train with the subset `name`."""
        if name in HELD_OUT_SUBSETS:
            return []
        training_names = {record.name for record in self.subsets.get(name, ())}
        # A trainval subset declares that val trains, where a test subset takes over the evaluation.
        does_val_train = (name, self._evaluation_name) == ("trainval", "test")
        candidates = (self.subsets.get(n, []) for n in (("test",) if does_val_train else HELD_OUT_SUBSETS))
        # Ultralytics requires a val entry, so a data set without a split repeats its train entry there.
        return [r for records in candidates if {r.name for r in records} != training_names for r in records]

    def _find_copies(self, name: str) -> list[Record]:
        """Find held-out images that were copied into the subset `name` together with their labels."""
        held_out = [record for record in self._list_held_out(name) if record.name not in self.image_errors]
        skipped = self.image_errors.keys() | {record.name for record in held_out}
        records = [record for record in self.subsets.get(name, ()) if record.name not in skipped]
        copies = find_copies(records, held_out, key=lambda record: (record.path.name, record.boxes))
        return copies if len(copies) < len(records) else []  # a complete copy is a data set without a split

    def _find_unlabeled_majority(self, records: list[Record]) -> list[Record]:
        """Ambiguous images are negatives while they are a minority. Otherwise the labeling is unfinished."""
        ambiguous = [r for r in records if r.name in self.assumed_empty and r.name not in self.untrainable]
        return ambiguous if len(ambiguous) >= sum(bool(record.boxes) for record in records) else []
