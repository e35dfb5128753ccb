"""Collecting labels with their images into a data set in which each image occurs once."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mmfsod.data.formats import repair
from mmfsod.data.formats.class_names import RESERVED_LABELS, find_case_variants, normalize_class_name
from mmfsod.data.formats.dataset import HELD_OUT_SUBSETS, UNNAMED_SUBSET, Dataset
from mmfsod.data.formats.entry import Emptiness, Entry
from mmfsod.data.formats.image_finder import ORIGINAL_SUFFIXES, ImageFinder
from mmfsod.data.formats.layout import find_innermost_subset, make_directory_key
from mmfsod.data.formats.subsets import FilesBySubset, split_by_lists
from mmfsod.data.images import read_image_header
from mmfsod.data.records import Record
from mmfsod.errors import UserError

_ImagesBySubset = dict[str, dict[Path, None]]  # The inner dict is an ordered set.


class _Match(NamedTuple):
    source: Path
    entry: Entry  # its record has the image's name and path
    header: repair.ImageHeader | None


class Pairing:
    """Accumulates labels by image path. A missing image gets an impossible path below its label file.

    Args:
        finder: Finds each label's image.
        format_name: The format of the label files.
    """

    def __init__(self, finder: ImageFinder, format_name: str) -> None:
        self.finder, self.format_name = finder, format_name
        self.problems = repair.Problems()
        self._declared: dict[str, None] = {}
        self._matches: list[_Match] = []
        self._image_errors: dict[Path, str] = {}
        self._missing: set[Path] = set()

    def declare_classes(self, classes: Iterable[str]) -> None:
        """Add `classes` to the class list, in order."""
        names = map(normalize_class_name, classes)
        self._declared.update(dict.fromkeys(name for name in names if name not in RESERVED_LABELS))

    def add(self, source: Path, entry: Entry, is_sidecar: bool, image: Path | None = None) -> None:
        """Pair an entry of the label file `source` with its image.

        Args:
            source: The label file.
            entry: The labels as the file states them.
            is_sidecar: Whether `source` labels only the image that it is named after.
            image: The image, if it is already known.
        """
        record, header = entry.record, None
        name = source.stem if is_sidecar else record.name
        record_path = source / name.lstrip("/")
        try:
            if image is None and is_sidecar:
                image = self.finder.find_for_sidecar(source, record)
            elif image is None:
                image = self.finder.find_for_entry(source, record, entry.subset)
            if image is None:
                self._missing.add(record_path)
                raise UserError(
                    f"The image {name!r} of {source} is not in {self.finder.directory}. "
                    "Restore it, or give its directory with --images."
                )
            # Only COCO's file_name is a stable identifier. Label Studio's is a URL.
            name, record_path = name if self.format_name == "coco" else image.name, image
            header = read_image_header(image)
        except UserError as error:
            self._image_errors[record_path] = str(error)
        record = record._replace(name=name, path=record_path)
        self._matches.append(_Match(source, entry._replace(record=record), header))

    def drop_orphans(self) -> None:
        """Leave out label files whose image was deleted, unless most of their directory has no image."""
        totals = Counter(match.source.parent for match in self._matches)
        orphans = [match for match in self._matches if match.entry.record.path in self._missing]
        orphan_counts = Counter(match.source.parent for match in orphans)
        dropped = set()
        for source, entry, _ in orphans:
            if 2 * orphan_counts[source.parent] <= totals[source.parent]:
                self.problems.add("label files with no image, left out", source)
                self._image_errors.pop(entry.record.path)
                dropped.add(source)
        self._matches = [match for match in self._matches if match.source not in dropped]

    def count_unlabeled(self) -> None:
        """Count the images that have no labels and are in a directory with labeled ones."""
        paths = {match.entry.record.path for match in self._matches}
        directories = {path.parent for path in paths}
        stems = {path.with_suffix("") for path in paths}
        for image in self.finder.images:
            is_converted = image.suffix.lower() in ORIGINAL_SUFFIXES and image.with_suffix("") in stems
            if image.parent in directories and image not in paths and not is_converted:
                self.problems.add("images with no label file, left out", image.name)

    def build_dataset(self, path: Path, files_by_subset: FilesBySubset, lists: list[Path]) -> Dataset:
        """Build the data set at `path`.

        Args:
            path: The path that the user gave.
            files_by_subset: The label files of each subset.
            lists: Files that list the images of a subset. They apply if no subset is named.
        """
        records, deciding_matches = self._merge_matches()
        records = self._make_names_unique(self._merge_case_variants(records))
        images_by_subset = self._split_subsets(files_by_subset, lists)
        subsets = {name: [records[image] for image in images] for name, images in images_by_subset.items()}
        self.problems.add("subsets with no labels", "train", subsets.get("train") == [])
        for message in self._image_errors.values():
            self.problems.add("images that cannot be used", message)
        labels = {box.label for record in records.values() for box in record.boxes}
        trainable = {box.label for record in records.values() for box in record.boxes if not box.crowd}
        for label in sorted(labels - trainable):
            self.problems.add("classes with only crowd boxes (iscrowd), which do not train", label)
        empty = {r.name: deciding_matches[image].entry for image, r in records.items() if not r.boxes}
        label_files = (m.source for m in self._matches if m.entry.emptiness is not Emptiness.MISSING)
        dataset = Dataset(
            path,
            self.format_name,
            (*self._declared, *sorted(labels - self._declared.keys())),
            subsets,
            [],
            {records[image].name: message for image, message in self._image_errors.items()},
            assumed_empty=frozenset(name for name, entry in empty.items() if _is_assumed_empty(entry)),
            untrainable=frozenset(
                name for name, e in empty.items() if e.record.boxes or e.emptiness is Emptiness.MISSING
            ),
            label_files=tuple(dict.fromkeys(label_files)),
        )
        for reason, excluded in dataset.list_training_exclusions().items():
            self.problems.add(reason, excluded and excluded[0].name, len(excluded))
        dataset.problems.extend(self.problems.format_lines())
        return dataset

    def _merge_matches(self) -> tuple[dict[Path, Record], dict[Path, _Match]]:
        """Return each image's repaired record, and the match that it came from."""
        ignores_exif = repair.infer_exif_ignored((m.entry, m.header) for m in self._matches if m.header)
        records: dict[Path, Record] = {}
        deciding: dict[Path, _Match] = {}
        for match in self._matches:
            record = self._repair(match, ignores_exif)
            first = deciding.get(record.path)
            if first is None or (_is_assumed_empty(first.entry) and not _is_assumed_empty(match.entry)):
                records[record.path], deciding[record.path] = record, match
            elif not _is_assumed_empty(match.entry) and set(records[record.path].boxes) != set(record.boxes):
                source_phrase = "within" if first.source == match.source else f"by {first.source} and"
                self._image_errors[record.path] = (
                    f"{record.path} is labelled twice and differently, {source_phrase} {match.source}. "
                    "Keep one of the two annotations."
                )
        return records, deciding

    def _repair(self, match: _Match, ignores_exif: bool | None) -> Record:
        source, entry, header = match
        record = entry.record
        if header:
            try:
                record = repair.convert_to_upright(entry, header, source, ignores_exif, self.problems)
            except UserError as error:
                self._image_errors[record.path] = str(error)
        labels = {box.label for box in record.boxes}
        if any(label in RESERVED_LABELS or label != normalize_class_name(label) for label in labels):
            boxes = [box._replace(label=normalize_class_name(box.label)) for box in record.boxes]
            reserved = [box.label for box in boxes if box.label in RESERVED_LABELS]
            example = reserved and f"{reserved[0]} in {record.name}"
            self.problems.add("regions with a reserved label or none, dropped", example, len(reserved))
            record = record._replace(boxes=tuple(box for box in boxes if box.label not in RESERVED_LABELS))
        return repair.sanitize_boxes(record, self.problems)

    def _merge_case_variants(self, records: dict[Path, Record]) -> dict[Path, Record]:
        box_counts = Counter(box.label for record in records.values() for box in record.boxes)
        if not (renames := find_case_variants(box_counts, self._declared, self.problems)):
            return records
        return {
            path: r._replace(boxes=tuple(b._replace(label=renames.get(b.label, b.label)) for b in r.boxes))
            for path, r in records.items()
        }

    def _split_subsets(self, files_by_subset: FilesBySubset, lists: list[Path]) -> _ImagesBySubset:
        """Return the images of each subset."""
        entries = defaultdict(list)
        for match in self._matches:
            entries[match.source].append(match.entry)
        subsets: _ImagesBySubset = defaultdict(dict)
        for name, files in files_by_subset.items():
            for entry in (entry for file in files for entry in entries[file]):
                subsets[entry.subset or name][entry.record.path] = None
            if name.startswith("train") and not any(entries[file] for file in files):
                subsets.setdefault(name, {})  # kept although empty, so that no other subset trains instead
        if subsets.keys() == {UNNAMED_SUBSET}:
            images = subsets[UNNAMED_SUBSET]
            listed = split_by_lists(list(images), lists, self.problems) if lists else {}
            if not any(listed.values()):
                return self._split_by_image_directory(images)
            subsets |= {name: dict.fromkeys(paths) for name, paths in listed.items()}
        if UNNAMED_SUBSET in subsets and {"train", "trainval"} & subsets.keys():
            named = {image for name, images in subsets.items() if name != UNNAMED_SUBSET for image in images}
            if unnamed := [image for image in subsets[UNNAMED_SUBSET] if image not in named]:
                self.problems.add("images in no named subset, not used", unnamed[0].name, len(unnamed))
        return subsets

    def _split_by_image_directory(self, images: dict[Path, None]) -> _ImagesBySubset:
        """Labels that name no subset may still cover images/train and images/val."""
        subsets: _ImagesBySubset = defaultdict(dict)
        for image in images:
            is_inside = image not in self._missing and image.is_relative_to(self.finder.directory)
            directories = image.parts[len(self.finder.directory.parts) : -1] if is_inside else ()
            subsets[find_innermost_subset(make_directory_key(directories)) or UNNAMED_SUBSET][image] = None
        is_split = len(subsets) > 1 and not subsets.keys().isdisjoint(HELD_OUT_SUBSETS)
        return subsets if is_split else {UNNAMED_SUBSET: images}

    def _make_names_unique(self, records: dict[Path, Record]) -> dict[Path, Record]:
        """Images that share a name are named by their relative path."""
        name_counts = Counter(record.name for record in records.values())
        return records | {
            path: record._replace(name=Path(os.path.relpath(path, self.finder.directory)).as_posix())
            for path, record in records.items()
            if name_counts[record.name] > 1
        }


def _is_assumed_empty(entry: Entry) -> bool:
    return not entry.record.boxes and entry.emptiness is not Emptiness.NEGATIVE
