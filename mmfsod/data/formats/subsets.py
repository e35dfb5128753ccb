"""Splitting label files into subsets by a YAML file, by image lists, or by directory names."""

import os
import re
from collections import defaultdict
from pathlib import Path

from mmfsod.data.formats import layout, parsing
from mmfsod.data.formats.dataset import UNNAMED_SUBSET
from mmfsod.data.formats.layout import DirectoryKey, infer_subset, make_directory_key, split_path
from mmfsod.data.formats.name_index import NameIndex, select_top_ranked
from mmfsod.data.formats.repair import Problems
from mmfsod.data.formats.yolo import YoloConfig
from mmfsod.errors import UserError

FilesBySubset = dict[str, list[Path]]


def get_list_root(path: Path) -> Path:
    """Return the directory whose labels the image list `path` refers to."""
    image_sets = (parent for parent in path.parents[:2] if layout.normalize_name(parent.name) == "imagesets")
    return next(image_sets, path).parent


def is_image_list(path: Path, root: Path) -> bool:
    """Return whether `path` lists the images of a subset, as `val.txt` and `autosplit_val.txt` do."""
    in_image_sets = layout.normalize_name(path.parent.name) in ("main", "imagesets")
    if path.suffix.lower() != ".txt" or not (in_image_sets or path.parent == root):
        return False
    if layout.parse_subset_name(path.stem):
        return True
    if not infer_subset(path.stem) or not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first_line = file.readline(4096).strip()
    # VOC's lists for one class, such as cat_val.txt, end each line with -1, 0 or 1.
    return layout.is_image(first_line) or (in_image_sets and not re.search(r"\A\Z|\s(-1|0|1)\Z", first_line))


def split_by_directories(labels: list[Path], root: Path, use_file_names: bool = False) -> FilesBySubset:
    """Split `labels` by directory names, and by the name of `root` if none denotes a subset.

    Args:
        labels: The label files.
        root: The directory that contains them.
        use_file_names: Whether a file's stem may also name its subset.
    """
    # A word counts only in a directory name that sets some labels apart: blood_test/ may hold them all.
    shared_depth = len(Path(os.path.commonpath({path.parent for path in labels} or {root})).parts)

    def find_subset(path: Path) -> str | None:
        names = (*path.parts[shared_depth:-1], *([path.stem] if use_file_names else ()))
        inferred = filter(None, map(infer_subset, reversed(names)))
        return next(inferred, None) or layout.find_innermost_subset(
            path.parts[len(root.parts) : shared_depth]
        )

    names = list(map(find_subset, labels))
    if set(names) == {None, "train"} and not use_file_names:  # Without val or test, it may be a class.
        return {UNNAMED_SUBSET: labels}
    default = None if any(names) else layout.find_directory_subset(root)
    subsets = defaultdict(list)
    for path, name in zip(labels, names, strict=True):
        subsets[name or default or UNNAMED_SUBSET].append(path)
    return dict(subsets)


def split_by_lists(labels: list[Path], lists: list[Path], problems: Problems) -> FilesBySubset:
    """Split `labels` by the image lists `lists`. Listed images without a label are added to `problems`."""
    labels_below = defaultdict(list)
    for label in labels:
        for depth in range(len(label.parts)):
            labels_below[label.parts[:depth]].append(label)
    indexes = {root: _index_labels(labels_below[root.parts], root) for root in set(map(get_list_root, lists))}
    subsets: FilesBySubset = defaultdict(list)
    for path in lists:
        listed_labels = _find_listed_labels(indexes[get_list_root(path)], path, problems)
        subsets[infer_subset(path.stem) or UNNAMED_SUBSET] += listed_labels
    return dict(subsets)


def split_by_config(labels: list[Path], config: YoloConfig, root: Path, problems: Problems) -> FilesBySubset:
    """Split `labels` by the train, val and test entries of a YOLO YAML file."""
    labels_below = defaultdict(list)
    index = _index_labels(labels, root)
    for label, directories in index.directory_keys.items():
        for depth in range(len(directories) + 1):
            labels_below[directories[:depth]].append(label)
    subsets: FilesBySubset = {name: [] for name in config.subsets}
    for name, entries in config.subsets.items():
        for entry in entries:
            names = split_path(entry)
            if entry.lower().endswith(".txt"):
                tails = (root.joinpath(*names[start:]) for start in range(len(names)))
                path = next((tail for tail in tails if tail.is_file()), None)
                matches = _find_listed_labels(index, path, problems) if path else []
            else:
                suffixes = _list_key_suffixes(config.base, names, root, is_flat=len(labels_below) <= 1)
                matches = next((labels_below[key] for key in suffixes if key in labels_below), [])
            problems.add("subsets in the YAML file with no labels found", entry, not matches)
            subsets[name] += matches
    return subsets


def _index_labels(labels: list[Path], root: Path) -> NameIndex:
    return NameIndex(root, {label: layout.get_image_stem(label.stem) for label in labels})


def _list_key_suffixes(base: str, names: list[str], root: Path, is_flat: bool) -> list[DirectoryKey]:
    """Return the keys that a YAML entry may denote, longest first: its prefix may be another machine's."""
    key, entry_key = make_directory_key((*split_path(base), *names)), make_directory_key(tuple(names))
    may_be_root = not entry_key or entry_key[-1] == layout.normalize_name(root.name)
    may_be_root = may_be_root or (is_flat and not layout.parse_subset_name(entry_key[-1]))
    return [key[start:] for start in range(len(key) + may_be_root)]


def _find_listed_labels(index: NameIndex, path: Path, problems: Problems) -> list[Path]:
    matches = []
    for line in filter(None, parsing.read_lines(path, parsing.MAX_LIST_MIB)):
        *directories, name = split_path(line) or [""]
        line_key = make_directory_key(tuple(directories))
        best = _find_closest_labels(index, layout.get_image_stem(name), line_key, infer_subset(path.stem))
        if len({label.parent for label in best}) > 1:
            raise UserError(f"{line!r} in {path} may mean {best[0]} or {best[-1]}. Add its directory.")
        matches += [label for label in best if label.stem in (name, name.rpartition(".")[0])] or best
        problems.add("listed images with no label file, left out", f"{line} in {path.name}", not best)
    return matches


def _find_closest_labels(index: NameIndex, stem: str, stated: DirectoryKey, subset: str | None) -> list[Path]:
    """Return the labels whose key shares the longest suffix with `stated`, preferring those in `subset`."""
    ranks = {}
    for label in index.find(stem, stated):
        key = index.directory_keys[label]
        shared = min(len(key), len(stated))
        if key[len(key) - shared :] == stated[len(stated) - shared :]:
            ranks[label] = (shared, subset in key, -len(key))
    return select_top_ranked(ranks)
