"""Reading the formats that have one label file for each image: VOC, LabelMe and YOLO."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from mmfsod.data.formats import layout, yolo
from mmfsod.data.formats.dataset import HELD_OUT_SUBSETS
from mmfsod.data.formats.entry import Coordinates, Emptiness, Entry
from mmfsod.data.formats.image_finder import ImageFinder
from mmfsod.data.formats.labelme import read_labelme_record
from mmfsod.data.formats.pairing import Pairing
from mmfsod.data.formats.source import Source
from mmfsod.data.formats.subsets import FilesBySubset, split_by_config, split_by_directories, split_by_lists
from mmfsod.data.formats.voc import read_voc_record
from mmfsod.data.formats.yolo import EMPTY_RECORD, YoloConfig, is_names_file
from mmfsod.data.formats.yolo_rows import validate_extra_columns
from mmfsod.data.records import Record
from mmfsod.errors import UserError

SIDECAR_SUFFIXES = {"voc": ".xml", "labelme": ".json", "yolo": ".txt"}
_RECORD_READERS = {"voc": read_voc_record, "labelme": read_labelme_record}
_MISSING_LABEL_PROBLEM = "images with no label file, left out of training, evaluated as empty"

# Label Studio's YOLO export and CVAT's YOLO 1.1 and VOC exports write a label file for every image,
# annotated or not. These names identify them.
_EXPORT_MARKER = re.compile(r"notes\.json|obj_.+_data|labelmap\.txt")


def read_sidecars(labels: list[Path], source: Source, pairing: Pairing) -> FilesBySubset:
    """Add the label files `labels` of `source` to `pairing`, and return them by subset."""
    finder, format_name, lists = pairing.finder, pairing.format_name, set(source.lists)
    suffix, is_yolo = SIDECAR_SUFFIXES[format_name], format_name == "yolo"
    # An empty or damaged file has no signature, but it has an image's name.
    unknown = (f for f, detected in source.files.items() if not detected and f not in lists)
    unknown = (f for f in unknown if f.suffix.lower() == suffix and not is_names_file(f))
    labels = [*labels, *filter(finder.has_matching_image, unknown)]
    missing = _find_missing_labels(labels, source, finder) if is_yolo and source.is_whole_directory else {}
    subsets = _split_subsets(format_name, sorted([*labels, *missing]), source, pairing)
    selected = dict.fromkeys(label for subset in subsets.values() for label in subset)
    existing = [label for label in selected if label not in missing]
    read = _RECORD_READERS.get(format_name) or _make_yolo_reader(existing, source, pairing)
    coordinates = Coordinates.RELATIVE if is_yolo else Coordinates.DECLARED
    is_tool_export = any(_EXPORT_MARKER.fullmatch(name) for file in source.files for name in file.parts[-2:])
    emptiness = Emptiness.AMBIGUOUS if is_tool_export else Emptiness.NEGATIVE
    for label in selected:
        if image := missing.get(label):
            pairing.problems.add(_MISSING_LABEL_PROBLEM, image.name)
            entry = Entry(EMPTY_RECORD, coordinates, Emptiness.MISSING)
            pairing.add(label, entry, is_sidecar=True, image=image)
        else:
            pairing.add(label, Entry(read(label), coordinates, emptiness), is_sidecar=True)
    if is_yolo or not lists:  # a VOC list declares that its images exist
        pairing.drop_orphans()
    if source.is_whole_directory and not lists:
        pairing.count_unlabeled()
    return subsets


def _split_subsets(format_name: str, labels: list[Path], source: Source, pairing: Pairing) -> FilesBySubset:
    if format_name == "yolo" and source.config and source.config.subsets:
        subsets = split_by_config(labels, source.config, source.root, pairing.problems)
    elif source.lists:
        subsets = split_by_lists(labels, source.lists, pairing.problems)
    else:
        return split_by_directories(labels, source.root)
    if source.is_single_list:
        return subsets
    if not any(subsets.values()):
        return split_by_directories(labels, source.root)
    unlisted = sorted(set(labels).difference(*subsets.values()))
    if unlisted and subsets.keys() <= set(HELD_OUT_SUBSETS):  # only the held-out images are listed
        for name, files in split_by_directories(unlisted, source.root).items():
            subsets.setdefault(name, []).extend(files)
    elif unlisted:
        pairing.problems.add("label files in no subset, left out", unlisted[0], len(unlisted))
    return subsets


def _find_missing_labels(labels: list[Path], source: Source, finder: ImageFinder) -> dict[Path, Path]:
    """Return the images that YOLO's convention evaluates as empty, by the label path that they would have.

    If most images have no label file, only those of a declared subset count as members of the data set.
    """
    label_directories, labeled = {}, set()
    for label in labels:
        with suppress(UserError):  # reported when the label is read
            image = finder.find_for_sidecar(label, EMPTY_RECORD)
            labeled.add(image)
            if image and layout.find_file_subset(image) == layout.find_file_subset(label):
                label_directories[image.parent] = label.parent
    existing = {(label.parent, layout.get_image_stem(label.stem)) for label in labels}
    missing = {
        directory / f"{image.name}.txt": image
        for image in finder.images
        if image not in labeled
        and (directory := label_directories.get(image.parent))
        and (directory, layout.get_image_stem(image.name)) not in existing
    }
    if source.lists or (source.config and source.config.subsets) or len(missing) <= len(labels):
        return missing
    return {path: missing[path] for path in missing if layout.find_file_subset(path) in HELD_OUT_SUBSETS}


def _make_yolo_reader(labels: list[Path], source: Source, pairing: Pairing) -> Callable[[Path], Record]:
    @cache
    def find_config(directory: Path) -> YoloConfig | None:
        """Find the nearest config, searching upward as far as the data set's root."""
        if config := source.config or yolo.find_yolo_config(directory):
            pairing.declare_classes(config.names.values())
            return config
        is_generic = not layout.make_directory_key((directory.name,))
        is_inner = is_generic or layout.parse_subset_name(directory.name)
        has_outer = is_inner or directory.is_relative_to(source.root)
        return find_config(directory.parent) if has_outer and directory != directory.parent else None

    def read_record(label: Path) -> Record:
        config = find_config(label.parent)
        pairing.problems.add("label files with no class names found, numbers used", label, config is None)
        return yolo.read_yolo_record(label, config)

    undeclared = (p for p in labels if not ((config := find_config(p.parent)) and config.has_keypoints))
    validate_extra_columns(undeclared, lambda path: yolo.read_yolo_rows(path).values())
    return read_record
