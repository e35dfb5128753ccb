"""Resolving a user's path to the set of files that may hold its labels."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from mmfsod.data.formats import layout, yolo
from mmfsod.data.formats.layout import iter_files, normalize_name
from mmfsod.data.formats.signatures import detect_format
from mmfsod.data.formats.subsets import get_list_root, is_image_list
from mmfsod.ownership import LABEL_EXPORT_NAMES, is_label_export

_LABEL_WORD = re.compile(r"(?<![a-z])(label|ann|xml|json|txt|yolo|voc|coco)")
_FORMAT_BY_SUFFIX = {".json": "coco", ".xml": "voc"}


class Source(NamedTuple):
    """The candidate label files of a path.

    Attributes:
        root: The directory that contains the labels.
        files: The detected label format of each file, or None.
        lists: The files that list the images of a subset.
        config: The YOLO config, if there is one.
        is_whole_directory: Whether the path selects all of `root`, not a single label file.
        is_single_list: Whether the path is one image list.
    """

    root: Path
    files: dict[Path, str | None]
    lists: list[Path]
    config: yolo.YoloConfig | None = None
    is_whole_directory: bool = True
    is_single_list: bool = False

    @property
    def image_root(self) -> Path:
        """The directory to search for images: `root`, or its parent if it holds only labels."""
        root = self.root
        is_inner = layout.parse_subset_name(root.name) or layout.is_label_directory(root.parent)
        for directory in (root, root.parent) if is_inner else (root,):
            is_named_as_labels = _LABEL_WORD.search(normalize_name(directory.name))
            if is_named_as_labels and not any(layout.is_image(path.name) for path in iter_files(root)):
                return directory.parent
        return root


def find_source(path: Path) -> Source:
    """Return the candidate label files for a directory, a label file, a YOLO config or an image list."""
    suffix = path.suffix.lower()
    if path.is_dir():
        source = _find_in_directory(path)
        if any(source.files.values()):
            return source
        exports = filter(is_label_export, (path / name for name in LABEL_EXPORT_NAMES))
        return _find_beside_images(path) or next(map(_find_in_directory, exports), source)
    if suffix in yolo.YAML_SUFFIXES:
        return _find_by_config(path.parent, yolo.read_yolo_yaml(path))
    if suffix == ".data" or yolo.is_names_file(path):
        return _find_in_directory(path.parent)
    if format_name := detect_format(path) or _FORMAT_BY_SUFFIX.get(suffix):
        return Source(path.parent, {path: format_name}, [], is_whole_directory=False)
    if suffix == ".txt":
        return _scan_directory(get_list_root(path))._replace(lists=[path], is_single_list=True)
    return Source(path.parent, {}, [])


def _scan_directory(root: Path) -> Source:
    files = {path: detect_format(path) for path in iter_files(root)}
    lists = [path for path, format_name in files.items() if not format_name and is_image_list(path, root)]
    return Source(root, files, lists)


def _find_in_directory(root: Path) -> Source:
    source = _scan_directory(root)
    outermost = Path(os.path.commonpath([path.parent for path in source.files] or [root]))
    format_names = set(source.files.values()) - {None}
    if (not format_names or "yolo" in format_names) and (config := yolo.find_yolo_config(outermost)):
        return _find_by_config(outermost, config)
    return source


def _find_by_config(directory: Path, config: yolo.YoloConfig) -> Source:
    """Prefer labels beside the YAML file to its absolute paths, which may point to an older copy."""
    base = Path(os.path.normpath(directory / config.base))
    source = _scan_directory(base if not Path(config.base).is_absolute() and base.is_dir() else directory)
    if "yolo" not in source.files.values():
        entries = (os.path.normpath(base / entry) for subset in config.subsets.values() for entry in subset)
        if existing := list(filter(Path.exists, map(Path, entries))):
            source = _scan_directory(Path(os.path.commonpath(list(map(_find_entry_root, existing)))))
    return source._replace(config=config)


def _find_entry_root(entry: Path) -> Path:
    return next((p.parent for p in (entry, entry.parent) if p.name == "images" or p.is_file()), entry)


def _find_beside_images(directory: Path) -> Source | None:
    """Find an image directory's labels: labels/val for images/val, *_val2017.json for val2017."""
    for ancestor in (directory, directory.parent):
        is_image_directory = layout.IMAGE_DIRECTORY_NAME.fullmatch(normalize_name(ancestor.name))
        for sibling in filter(layout.is_label_directory, sorted(ancestor.parent.glob("*/"))):
            label_directory = sibling / directory.relative_to(ancestor)
            if is_image_directory and label_directory.is_dir():
                source = _find_in_directory(label_directory)
            else:
                named = (p for p in sorted(sibling.glob("*.json")) if directory.name in layout.split_stem(p))
                source = Source(sibling, {path: detect_format(path) for path in named}, [])
            if any(source.files.values()):
                return source
    return None
