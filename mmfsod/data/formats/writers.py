"""Writing boxes in the label formats that annotation tools import."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import yaml

from mmfsod.data.formats.coco import open_coco_writer
from mmfsod.data.formats.layout import is_image, normalize_name, split_path
from mmfsod.data.formats.parsing import make_unknown_class_error
from mmfsod.data.formats.sidecars import SIDECAR_SUFFIXES
from mmfsod.data.formats.voc import format_voc_xml
from mmfsod.data.formats.yolo import format_yolo_text
from mmfsod.data.records import Record
from mmfsod.errors import UserError
from mmfsod.files import atomic_path, write_text

# The outputs of each format. For YOLO and VOC, the label and image directories come first.
_OUTPUTS = {
    "coco": ("annotations.json",),
    "yolo": ("labels", "images", "classes.txt", "data.yaml"),
    "voc": ("Annotations", "JPEGImages"),
}
LABEL_FORMATS = tuple(_OUTPUTS)
_MAX_STEM_BYTES = 200


class LabelWriter(NamedTuple):
    """An open label export, whose `add` writes one record."""

    add: Callable[[Record], None]


@contextmanager
def open_label_writer(format: str, directory: Path, classes: Sequence[str]) -> Iterator[LabelWriter]:
    """Yield a writer of label files. YOLO and VOC pair files by name, so they also get copies of the images.

    Args:
        format: One of `LABEL_FORMATS`.
        directory: The output directory. Existing labels in it raise `UserError`.
        classes: The class names, in the order of their ids.
    """
    if format not in _OUTPUTS:
        raise UserError(f"Unknown label format {format!r}. Choose from: {', '.join(LABEL_FORMATS)}.")
    outputs = [directory / name for name in _OUTPUTS[format]]
    for path in outputs:
        if path.is_symlink() or path.is_file() or any(path.glob("*")):
            raise UserError(f"{path} exists, and labels are never overwritten. Choose another directory.")
    if format == "coco":
        with open_coco_writer(outputs[0], classes) as add:
            yield LabelWriter(add)
        return
    labels, images = outputs[:2]
    used_stems: set[str] = set()

    def add_files(record: Record) -> None:
        if unknown := [box.label for box in record.boxes if box.label not in classes]:
            raise make_unknown_class_error(unknown[0], classes)
        stem = make_unique_stem(record.name, used_stems)
        image_name = stem + (record.path.suffix if is_image(record.path.name) else ".jpg")
        if is_image(record.path.name) and record.path.is_file():  # A video frame has no file.
            with atomic_path(images / image_name, durable=False) as partial:
                shutil.copyfile(record.path, partial)
        record = record._replace(name=image_name)
        text = format_yolo_text(record, classes) if format == "yolo" else format_voc_xml(record)
        with atomic_path(labels / (stem + SIDECAR_SUFFIXES[format]), durable=False) as partial:
            partial.write_text(text, encoding="utf-8")

    if format == "yolo":
        write_text(directory / "classes.txt", "".join(f"{' '.join(name.splitlines())}\n" for name in classes))
        config = {"train": "images", "val": "images", "names": list(classes)}
        write_text(directory / "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False))
    yield LabelWriter(add_files)


def make_unique_stem(name: str, used_stems: set[str]) -> str:
    """Return a safe file stem for `name` that is not in `used_stems` (ignoring case), and add it there."""
    safe_name = re.sub(r'[<>:"|?*\x00-\x1f]', "_", "_".join(split_path(name)))
    safe_name = safe_name.encode(errors="replace")[-_MAX_STEM_BYTES:].decode(errors="ignore").lstrip(". ")
    stem = (safe_name.rpartition(".")[0] if is_image(safe_name) else safe_name) or "image"
    if normalize_name(stem) in ("classes", "labels"):  # as a .txt file, that would be a list of class names
        stem += "_"
    candidates = chain([stem], (f"{stem}_{index}" for index in count(2)))
    unique_stem = next(option for option in candidates if normalize_name(option) not in used_stems)
    used_stems.add(normalize_name(unique_stem))
    return unique_stem
