"""A base/novel split of a custom data set, in any format that `load_dataset` reads."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mmfsod.data.benchmarks.base import Benchmark
from mmfsod.data.formats import Dataset, load_dataset, make_unknown_class_error
from mmfsod.data.formats.copies import find_copies
from mmfsod.data.records import LabelSet, Record
from mmfsod.errors import UserError


class CustomBenchmark(Benchmark):
    """A benchmark on a custom data set.

    Args:
        train: The training labels.
        test: The test labels.
        novel: The novel classes.
        base: The base classes, or None for all other classes of `train`.
        root: The directory that relative paths start from.
        train_images: The directory of the training images, if it cannot be inferred from the labels.
        test_images: The same for the test images.
        metric: "coco" or "voc07".
        val: The validation labels, for `val_interval`. The default is the `val` subset of `train` unless
            that trains or is the test set, and otherwise one in five training images.
        val_images: The directory of the images of `val`, if it cannot be inferred.
    """

    name = "custom"

    def __init__(
        self,
        train: str | Path,
        test: str | Path,
        novel: Sequence[str],
        base: Sequence[str] | None = None,
        root: str | Path = "data",
        train_images: str | Path | None = None,
        test_images: str | Path | None = None,
        metric: str = "coco",
        val: str | Path | None = None,
        val_images: str | Path | None = None,
    ) -> None:
        if metric not in ("coco", "voc07"):
            raise UserError(f"data.metric must be 'coco' or 'voc07', not {metric!r}.")
        self.metric = metric
        self.root = Path(root).expanduser()
        self._train, self._train_images = train, train_images
        self._test, self._test_images = test, test_images
        self._val, self._val_images = val, val_images
        self._novel = _parse_class_names(novel)
        self._base = None if base is None else _parse_class_names(base)
        if overlap := [name for name in self._base or () if name in self._novel]:
            raise UserError(f"{overlap[0]!r} is in both data.base and data.novel. Remove it from one.")

    @property
    def base_classes(self) -> tuple[str, ...]:
        names = self._training_labels.classes
        base = tuple(name for name in names if name not in self._novel) if self._base is None else self._base
        if not base:
            raise UserError(f"No class of {self._train} is left as a base class. Name fewer in data.novel.")
        return base

    @property
    def novel_classes(self) -> tuple[str, ...]:
        return self._novel

    def _get_protocol(self) -> dict[str, Any]:
        return {
            "benchmark": self.name,
            "train": _strip_absolute_directory(self._train),
            "test": _strip_absolute_directory(self._test),
            "novel": list(self._novel),
            "metric": self.metric,
        }

    def _read_training(self) -> list[Record]:
        return self._training_labels.records

    def _read_test(self) -> list[Record]:
        return self._load_labels(self._test, self._test_images).get_evaluation_subset().records

    def _read_validation(self) -> list[Record]:
        if self._val:
            dataset = self._load_labels(self._val, self._val_images)
            subset = (
                dataset.get_subset("val") if "val" in dataset.subsets else dataset.get_evaluation_subset()
            )
            return subset.records
        return self._val_subset or super()._read_validation()

    def _describe_validation(self) -> str:
        if self._val:
            return _strip_absolute_directory(self._val)
        return "the val subset" if self._val_subset else super()._describe_validation()

    @cached_property
    def _val_subset(self) -> list[Record]:
        training_paths = {record.path for record in self._training_labels.records}
        records = [r for r in self._training_dataset.subsets.get("val", ()) if r.path not in training_paths]
        return [] if self._find_test_images(records) or not any(r.boxes for r in records) else records

    def _read_lists(self, k: int, directory: Path | None) -> dict[str, list[Record]]:
        raise UserError("Only VOC and COCO have shot lists. Sample with --seed N (--seeds for a benchmark).")

    def _find_test_images(self, records: Iterable[Record]) -> list[str]:
        """Files of equal name are compared by content: two directories may each have a 0001.jpg."""
        copies = find_copies(records, self.test_set().records, key=lambda record: record.path.name)
        return [record.name for record in copies]

    @cached_property
    def _training_dataset(self) -> Dataset:
        return self._load_labels(self._train, self._train_images)

    @cached_property
    def _training_labels(self) -> LabelSet:
        labels = self._training_dataset.training_part()
        for name in (*self._novel, *(self._base or ())):
            if name not in labels.classes:
                raise make_unknown_class_error(name, labels.classes)
        return labels

    def _load_labels(self, labels: str | Path, images: str | Path | None) -> Dataset:
        image_directory = self.root / Path(images).expanduser() if images else None
        return load_dataset(self.root / Path(labels).expanduser(), image_directory)


def _parse_class_names(names: Sequence[str]) -> tuple[str, ...]:
    """`--cfg-options data.novel=cat` is parsed as a string, and a class named 7 as a number."""
    return tuple(dict.fromkeys(map(str, names if isinstance(names, list | tuple) else [names])))


def _strip_absolute_directory(path: str | Path) -> str:
    path = Path(path).expanduser()
    return path.name if path.is_absolute() else path.as_posix()
