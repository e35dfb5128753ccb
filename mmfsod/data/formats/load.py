"""Loading a data set: find the label files, read them, and pair them with their images."""

import os
import re
from dataclasses import replace
from pathlib import Path

from mmfsod.data.formats import layout, parsing
from mmfsod.data.formats.coco import read_coco_export
from mmfsod.data.formats.cvat import read_cvat_export
from mmfsod.data.formats.dataset import HELD_OUT_SUBSETS, Dataset
from mmfsod.data.formats.image_finder import ImageFinder
from mmfsod.data.formats.label_studio import read_label_studio_export
from mmfsod.data.formats.pairing import Pairing
from mmfsod.data.formats.sidecars import SIDECAR_SUFFIXES, read_sidecars
from mmfsod.data.formats.signatures import UNSUPPORTED_FORMATS
from mmfsod.data.formats.source import Source, find_source
from mmfsod.data.formats.subsets import FilesBySubset, split_by_directories
from mmfsod.data.formats.yolo import YAML_SUFFIXES
from mmfsod.errors import UserError

_EXPORT_READERS = {
    "coco": read_coco_export,
    "cvat": read_cvat_export,
    "label-studio": read_label_studio_export,
}
_COCO_NAME = re.compile(r"(_annotations\.coco|instances_.*|train|val|valid|test)\.json")
# COCO itself keeps captions and keypoints of the same images beside its boxes.
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_", "labels_")
_SUPPORTED = "COCO JSON, VOC XML, YOLO, LabelMe, CVAT for images or Label Studio JSON"


def load_dataset(path: Path, images: Path | None = None) -> Dataset:
    """Read COCO, VOC, YOLO, LabelMe, CVAT or Label Studio labels.

    Args:
        path: A data set's directory, or the directory or label file of one subset.
        images: The directory to search for images, if they are not with the labels.

    Returns:
        The data set in the format that labels the most images.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a data set's directory or one of its label files.")
    if images is not None and not images.is_dir():
        raise UserError(f"{images} is not a directory. Give --images the directory of the image files.")
    absolute_path = Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would follow links)
    source = find_source(absolute_path)
    finder = ImageFinder(source.image_root, images and Path(os.path.abspath(images)))  # noqa: PTH100
    all_formats = (*_EXPORT_READERS, *SIDECAR_SUFFIXES, *UNSUPPORTED_FORMATS)
    files = {name: [f for f, detected in source.files.items() if detected == name] for name in all_formats}
    sidecar_formats = [name for name in SIDECAR_SUFFIXES if files[name] or (name == "yolo" and source.config)]
    sidecar_formats.sort(key=lambda name: -len(files[name]))
    format_names = [name for name in _EXPORT_READERS if files[name]] + sidecar_formats
    datasets: list[Dataset] = []
    for format_name in ["yolo"] if path.suffix.lower() in YAML_SUFFIXES else format_names:
        is_export, label_files = format_name in _EXPORT_READERS, files[format_name]
        # A few stray files must not stop a data set in another format.
        if is_export or all(len(label_files) >= _count_labeled(other) for other in datasets):
            pairing = Pairing(finder, format_name)
            subsets = (_read_exports if is_export else read_sidecars)(label_files, source, pairing)
            subsets = _add_empty_training_subset(subsets, source)
            datasets.append(pairing.build_dataset(path, subsets, source.lists if is_export else []))
    unsupported = [format_name for format_name in UNSUPPORTED_FORMATS if files[format_name]]
    if unsupported and not any(record.boxes for dataset in datasets for record in dataset.records):
        file = files[unsupported[0]][0]
        raise UserError(f"{file} is {unsupported[0]}, which is not supported. Export it as {_SUPPORTED}.")
    datasets = [dataset for dataset in datasets if dataset.records]
    if not datasets:
        raise UserError(f"No labelled images were found in {path}. Export them as {_SUPPORTED}.")
    selected = max(datasets, key=lambda d: (sum(map(bool, d.subsets.values())) > 1, _count_labeled(d)))
    for name, unread in files.items():
        if name != selected.format and unread:
            selected.problems.append(f"{name} label files not read: {len(unread)} (first: {unread[0]})")
    path_subset = layout.find_directory_subset(absolute_path)
    is_selected = source.is_single_list or not source.is_whole_directory or path_subset in selected.subsets
    return replace(selected, path_selects_subset=is_selected and len(selected.subsets) == 1)


def _count_labeled(dataset: Dataset) -> int:
    records = dataset.records
    return len(records) - dataset.count_assumed_empty(records)


def _add_empty_training_subset(subsets: FilesBySubset, source: Source) -> FilesBySubset:
    """Add an empty train subset if training images have no labels, so that no other subset trains."""
    if source.is_single_list or not subsets.keys() <= set(HELD_OUT_SUBSETS):
        return subsets
    directories = {
        file.parent.relative_to(source.root) for file in source.files if layout.is_image(file.name)
    }
    has_training_images = any(layout.find_innermost_subset(d.parts) == "train" for d in directories)
    return {"train": [], **subsets} if has_training_images else subsets


def _read_exports(files: list[Path], source: Source, pairing: Pairing) -> FilesBySubset:
    if pairing.format_name == "coco":
        unknown = (file for file, format_name in source.files.items() if format_name is None)
        files = sorted([*files, *filter(_is_damaged_coco_file, unknown)])
        if any(file.name.startswith("instances_") for file in files):
            files = [file for file in files if not file.name.startswith(_OTHER_COCO_TASKS)]
        # `mmfsod shots` repeats some boxes of the other files.
        files = [file for file in files if file.name != "shots.json"] or files
    for file in files:
        export = _EXPORT_READERS[pairing.format_name](file)
        pairing.declare_classes(export.classes)
        for entry in export.entries:
            pairing.add(file, entry, is_sidecar=False)
        for name in export.unlabeled:
            pairing.problems.add("tasks with no submitted annotation, left out", name)
    return split_by_directories(files, source.root, use_file_names=True)


def _is_damaged_coco_file(path: Path) -> bool:
    """An empty or damaged file has no signature, but its name shows that it should hold labels."""
    if _COCO_NAME.fullmatch(path.name):
        return True
    if path.suffix.lower() != ".json" or not layout.infer_subset(path.stem):
        return False
    try:
        with parsing.wrap_read_errors(path, "JSON"):
            return not parsing.parse_json(path)
    except UserError:
        return True
