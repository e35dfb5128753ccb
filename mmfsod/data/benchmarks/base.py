"""The base class of benchmarks: base training set, shots, and detection of test images in training data."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from mmfsod.data.formats.copies import find_copies
from mmfsod.data.records import LabelSet, Record
from mmfsod.data.shots import sample_shots, select_listed_shots, validate_shot_count
from mmfsod.errors import UserError


class Benchmark(ABC):
    """A training set, a test set, and a base/novel split of their classes. Labels are read lazily, once."""

    name: str
    metric: str
    # Whether the validation images are excluded from the training set; see `hold_out_validation`.
    has_validation = False
    # One in this many training images is a validation image.
    validation_stride = 5

    @property
    @abstractmethod
    def base_classes(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def novel_classes(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _get_protocol(self) -> dict[str, Any]: ...

    @abstractmethod
    def _read_training(self) -> list[Record]: ...

    @abstractmethod
    def _read_test(self) -> list[Record]: ...

    @abstractmethod
    def _read_lists(self, k: int, directory: Path | None) -> dict[str, list[Record]]:
        """Return the images in each class's shot list. `directory=None` selects the official lists."""

    @abstractmethod
    def _find_test_images(self, records: Iterable[Record]) -> list[str]: ...

    @property
    def classes(self) -> tuple[str, ...]:
        return self.base_classes + self.novel_classes

    @property
    def protocol(self) -> dict[str, Any]:
        """The protocol to report with a result. It is the same for all splits and has no local paths."""
        protocol = self._get_protocol()
        if self.has_validation:
            protocol["validation"] = self._describe_validation()
            if self.validates_on_training_images:
                protocol["train"] += ", less the validation images"
        return protocol

    @property
    def validates_on_training_images(self) -> bool:
        """Whether validation takes images from the training set."""
        return len(self._training_set.records) < len(self._training_records)

    def hold_out_validation(self) -> Self:
        """Return this benchmark with a validation set, whose images neither train nor become shots."""
        return self if self.has_validation else self._with_validation

    def validation_set(self, training: LabelSet) -> LabelSet:
        """Return the validation images for a run, with the boxes of its classes.

        Args:
            training: The run's labels. Shot lists are fixed, so their images are left out of the result.
        """
        training_paths = {record.path for record in training.records}
        records = [record for record in self._validation_records if record.path not in training_paths]
        labels = _filter_classes(records, training.classes)
        if not any(box.is_target for record in labels.records for box in record.boxes):
            raise UserError(
                f"The validation images ({self._describe_validation()}) have no box of the model's classes. "
                "Set val_interval=None, or give a custom benchmark data.val."
            )
        return labels

    def training_set(self) -> LabelSet:
        """Return all training labels, including novel classes. Use them only to sample shots."""
        return self._training_set

    def test_set(self) -> LabelSet:
        return self._test_set

    def base_training_set(self, drop_images_with_novel: bool = False) -> LabelSet:
        """Return the images that have a base object, without the boxes of novel classes.

        Args:
            drop_images_with_novel: Also drop each image that has a non-difficult novel object, as MPSR
                does.
        """
        records = self._training_set.records
        if drop_images_with_novel:
            novel = set(self.novel_classes)
            records = [r for r in records if not any(b.label in novel and not b.difficult for b in r.boxes)]
        records = _filter_classes(records, self.base_classes).records
        return LabelSet(self.base_classes, [r for r in records if any(not box.crowd for box in r.boxes)])

    def shots(self, k: int, seed: int | None = None, lists: str | Path | None = None) -> LabelSet:
        """Select the few-shot training set.

        Args:
            k: The number of boxes per class.
            seed: The seed for sampling, or None to read shot lists.
            lists: The directory of the shot lists, or None for the official lists under the data root.
        """
        if seed is not None:
            if lists is not None:
                raise UserError("Shots come from a seed or from lists. Give --seed or --lists, not both.")
            return sample_shots(self._training_set, k, seed)
        validate_shot_count(k)
        shots = select_listed_shots(self._read_lists(k, Path(lists).expanduser() if lists else None), k)
        self._check_leakage(shots.records, "shot lists", "Use other lists, or sample with --seed.")
        return shots

    def _read_validation(self) -> list[Record]:
        return self._training_records[:: self.validation_stride]

    def _describe_validation(self) -> str:
        return f"one in {self.validation_stride} training images"

    @cached_property
    def _with_validation(self) -> Self:
        benchmark = copy.copy(self)
        benchmark.has_validation = True
        vars(benchmark).pop("_training_set", None)
        return benchmark

    @cached_property
    def _validation_records(self) -> list[Record]:
        records = self._read_validation()
        self._check_leakage(records, "validation images", "A model must not be selected on the test set.")
        return records

    @cached_property
    def _training_records(self) -> list[Record]:
        records = self._read_training()
        self._check_leakage(records, "training images", "Remove them from one of the two sets.")
        return records

    @cached_property
    def _training_set(self) -> LabelSet:
        records = self._training_records
        if self.has_validation:
            copies = find_copies(records, self._validation_records, key=lambda record: record.path.name)
            held_out = {record.path for record in (*self._validation_records, *copies)}
            records = [record for record in records if record.path not in held_out]
        return _filter_classes(records, self.classes)

    @cached_property
    def _test_set(self) -> LabelSet:
        return _filter_classes(self._read_test(), self.classes)

    def _check_leakage(self, records: Iterable[Record], description: str, hint: str) -> None:
        if leaked := self._find_test_images(records):
            test_name = self._get_protocol()["test"]
            raise UserError(
                f"The {description} include {len(leaked)} of the test images ({test_name}), "
                f"such as {leaked[0]}. {hint}"
            )


def _filter_classes(records: Iterable[Record], classes: Sequence[str]) -> LabelSet:
    class_set = set(classes)
    filtered = [r._replace(boxes=tuple(box for box in r.boxes if box.label in class_set)) for r in records]
    return LabelSet(tuple(classes), filtered)
