"""Finding the image that a label refers to. An ambiguous match raises `UserError`."""

import os
import re
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from mmfsod.data.formats import layout
from mmfsod.data.formats.layout import DirectoryKey, get_image_stem, normalize_name, split_path
from mmfsod.data.formats.name_index import NameIndex, select_top_ranked
from mmfsod.data.records import Record
from mmfsod.errors import UserError
from mmfsod.ownership import is_generated_file, is_label_export

# Most annotation tools cannot open these, so a label belongs to the converted copy if there is one.
ORIGINAL_SUFFIXES = (".heic", ".heif")
# Label Studio puts eight hex digits before the name of an uploaded or downloaded image.
_UPLOAD_PREFIX = re.compile(r"\A(?:[0-9a-f]{8}(?:-|__))+")


class ImageFinder:
    """Matches labels to images by file name, then by the directory names that their paths share.

    Args:
        root: The directory that contains the labels.
        images: The directory to search for images, or None to search `root`.
    """

    def __init__(self, root: Path, images: Path | None) -> None:
        self.root, self.directory, self.is_explicit = root, images or root, images is not None
        self._copy_roots: dict[Path, list[Path]] = {}

    @cached_property
    def images(self) -> list[Path]:
        return [path for path in layout.iter_files(self.directory) if layout.is_image(path.name)]

    def find_for_entry(self, source: Path, record: Record, subset: str | None) -> Path | None:
        """Return the image of one entry of the multi-image label file `source`, or None."""
        if not self.is_explicit and record.path.is_absolute() and record.path.is_file():
            return self._find_local_copy(source, record) or record.path
        hints = [*layout.split_stem(source), *filter(None, [subset])]
        return self._find_by_path(source, record.name, hints) or self._find_uploaded(
            source, record.name, hints
        )

    def find_for_sidecar(self, source: Path, record: Record) -> Path | None:
        """Return the image of a single-image label file: by its stem, else by the often stale stored name."""
        stem = source.stem
        candidates = self._list_by_stem(stem, self._get_context(source, []))
        if len(candidates) > 1:  # a.png.txt is the label of a.png, which leaves a.txt to a.jpg
            candidates = [c for c in candidates if c.name == stem or not source.with_stem(c.name).exists()]
        names = split_path(record.name) or [""]
        return (
            self._select_best(candidates, source, [], names[-1])
            or self._find_by_path(source, record.name, [])
            or self._find_uploaded(source, source.stem, [])
        )

    def has_matching_image(self, source: Path) -> bool:
        """Return whether the stem of the file `source` is the name of some image."""
        context = self._get_context(source, [])
        return bool(self._list_by_stem(source.stem, context) or self._list_uploaded(source.stem, context))

    def _find_local_copy(self, source: Path, record: Record) -> Path | None:
        """Return the image beside `source` if the labels were copied away from the absolute `record.path`."""
        if record.path.is_relative_to(self.root):
            return None
        name = Path(record.path.name if Path(record.name).is_absolute() else record.name)
        components = record.path.parts[1:] if record.path.parts[-len(name.parts) :] == name.parts else ()
        suffixes = [Path(*components[start:]) for start in range(len(components) - len(name.parts) + 1)]
        paths = (directory / suffix for suffix in suffixes for directory in self._list_copy_roots(source))
        return next(filter(Path.is_file, paths), None)

    def _list_copy_roots(self, source: Path) -> list[Path]:
        if source not in self._copy_roots:
            # An output directory may hold unrelated images of the same names.
            roots = [source.parent] if is_label_export(source.parent) else [source.parent, self.root]
            directories = (directory for root in roots for directory in (root, root / "images"))
            self._copy_roots[source] = [] if is_generated_file(source) else list(dict.fromkeys(directories))
        return self._copy_roots[source]

    def _list_by_stem(self, stem: str, context: DirectoryKey) -> list[Path]:
        return self._index.find(normalize_name(stem), context) or self._list_by_name(stem, context)

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex(self.directory, {path: get_image_stem(path.name) for path in self.images})

    @cached_property
    def _upload_index(self) -> NameIndex:
        return NameIndex(self.directory, {path: _sanitize_stem(path.name) for path in self.images})

    def _list_uploaded(self, name: str, context: DirectoryKey) -> list[Path]:
        original, prefix_count = _UPLOAD_PREFIX.subn("", unquote(name))
        return self._upload_index.find(_sanitize_stem(original), context) if prefix_count else []

    def _find_uploaded(self, source: Path, stated: str, hints: list[str]) -> Path | None:
        """Find the local original of an image that Label Studio renamed."""
        name = (split_path(stated) or [""])[-1]
        candidates = self._list_uploaded(name, self._get_context(source, hints))
        return self._select_best(candidates, source, hints, _UPLOAD_PREFIX.sub("", name))

    def _get_context(self, source: Path, hints: list[str]) -> DirectoryKey:
        return layout.make_directory_key((*source.parts[len(self.root.parts) - 1 : -1], *hints))

    def _list_by_name(self, name: str, context: DirectoryKey) -> list[Path]:
        return [
            path
            for path in self._index.find(get_image_stem(name), context)
            if normalize_name(path.name) == normalize_name(name)
        ]

    def _find_by_path(self, source: Path, stated: str, words: list[str]) -> Path | None:
        for variant in dict.fromkeys((stated, unquote(stated))):
            *directories, name = split_path(variant) or [""]
            hints = [*words, *directories]
            context = self._get_context(source, hints)
            # CVAT names a video's frames without a suffix.
            candidates = (
                self._list_by_name(name, context)
                if "." in name
                else self._index.find(normalize_name(name), context)
            )
            if matches := self._select_best(candidates, source, hints, name):
                return matches
        if self.is_explicit or not layout.is_image(stated):
            return None
        literal_path = Path(os.path.normpath(source.parent / stated.replace("\\", "/")))
        return literal_path if literal_path.is_file() else None

    def _select_best(self, candidates: list[Path], source: Path, hints: list[str], name: str) -> Path | None:
        if not candidates:
            return None
        context = self._get_context(source, hints)
        words, subset = frozenset(context), layout.find_innermost_subset(context)
        has_matching_directory = not self.is_explicit and self._index.has_key_within(words)
        ranks = {}
        for path in candidates:
            directories = self._index.directory_keys[path]
            unmatched = [directory for directory in directories if directory not in words]
            if unmatched and ((subset and layout.find_innermost_subset(unmatched)) or has_matching_directory):
                continue  # It is in another subset, or is a mask or a preview of the missing image.
            ranks[path] = (
                len(directories) - len(unmatched),
                -len(unmatched),
                path.parent.name in hints,
                path.parent == source.parent,
                normalize_name(path.name) == normalize_name(name),
                path.name == name or path.stem == source.stem,
                path.suffix.lower() not in ORIGINAL_SUFFIXES,
            )
        best = select_top_ranked(ranks)
        if len(best) > 1:
            raise UserError(f"{source} may mean {best[0]} or {best[1]}. Rename one, or choose with --images.")
        return best[0] if best else None


def _sanitize_stem(name: str) -> str:
    """Apply the changes that an upload makes to a file name: spaces to underscores, no punctuation."""
    return re.sub(r"[^-\w.]", "", get_image_stem(name).replace(" ", "_"))
