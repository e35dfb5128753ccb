"""YOLO text labels, and the Ultralytics and Darknet files that name their classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mmfsod.data.formats import parsing
from mmfsod.data.formats.geometry import compute_polygon_extent
from mmfsod.data.formats.layout import parse_subset_name
from mmfsod.data.formats.yolo_rows import Row, is_pose_row
from mmfsod.data.records import Box, Record
from mmfsod.errors import UserError

MAX_YAML_MIB = 1
MAX_YAML_DEPTH = 20
MAX_YAML_ALIASES = 100
MAX_CLASS_COUNT = 100_000
YAML_SUFFIXES = (".yaml", ".yml")
EMPTY_RECORD = Record("", Path(), 1, 1)


class YoloConfig(NamedTuple):
    """The content of a YOLO data file or class list.

    Attributes:
        names: The class name of each id.
        subsets: The image directories or image lists of each subset, verbatim.
        base: The `path` entry, which they are relative to.
        has_keypoints: Whether `kpt_shape` declares pose rows.
    """

    names: dict[int, str]
    subsets: dict[str, list[str]]
    base: str = ""
    has_keypoints: bool = False


def is_names_file(path: Path) -> bool:
    """Return whether `path` has the name of a class list."""
    return path.suffix.lower() in (".names", ".labels") or path.name.lower() in ("classes.txt", "labels.txt")


def find_yolo_config(directory: Path) -> YoloConfig | None:
    """Return the config from the directory's YAML file, else from its class list, else None."""
    yamls = [path for path in sorted(directory.glob("[!.]*")) if path.suffix.lower() in YAML_SUFFIXES]
    default_files = [path for path in yamls if path.stem.lower() in ("data", "dataset")]
    if paths := default_files or [path for path in yamls if _is_data_yaml(path)]:
        return _require_agreement({path: read_yolo_yaml(path) for path in paths})
    return _read_class_list(directory)


def read_yolo_yaml(path: Path) -> YoloConfig:
    """Read an Ultralytics data file. Without `names`, a class list beside it or `nc` gives the classes."""
    with parsing.wrap_read_errors(path, "YOLO data YAML"):
        content = _load_yaml(parsing.read_limited_bytes(path, MAX_YAML_MIB))
        if not isinstance(content, dict):
            raise ValueError("its top level is not a mapping")
        if isinstance(listed := content.get("names"), dict | list):
            pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
            names = dict(sorted((int(index), parsing.parse_class_name(name)) for index, name in pairs))
        elif class_list := _read_class_list(path.parent):
            names = class_list.names
        elif not listed and 0 < (class_count := int(content.get("nc") or 0)) <= MAX_CLASS_COUNT:
            names = {index: str(index) for index in range(class_count)}
        else:
            raise ValueError(f"it needs 'names', a list or a mapping, or 'nc', from 1 to {MAX_CLASS_COUNT:,}")
        subsets: dict[str, list[str]] = {}
        for key, value in content.items():
            if (subset := parse_subset_name(key)) and value not in ("", "null", "~"):
                entries = value if isinstance(value, list) else [value]
                subsets.setdefault(subset, []).extend(entry.strip() for entry in entries)
        return YoloConfig(names, subsets, content.get("path", "").strip(), "kpt_shape" in content)


def read_yolo_rows(path: Path) -> dict[int, Row]:
    """Return the numbers of each row by line number, without blank lines and comments."""
    rows = {}
    for line_number, line in enumerate(parsing.read_lines(path, parsing.MAX_LABEL_MIB), 1):
        if fields := line.partition("#")[0].split():
            with parsing.wrap_read_errors(path, f"YOLO text in line {line_number}"):
                rows[line_number] = list(map(parsing.parse_number, fields))
    return rows


def read_yolo_record(path: Path, config: YoloConfig | None) -> Record:
    """Return the boxes in relative coordinates. Without a `config`, each class is named by its id."""
    rows = read_yolo_rows(path)
    # Ultralytics' tracker appends a score and a track id, which makes a row as long as a triangle's.
    is_tracked = all(len(row) == 7 and row[6].is_integer() for row in rows.values())
    is_tracked = is_tracked and any(row[6] > 1 and row[5] <= 1 for row in rows.values())
    boxes = []
    for line_number, row in rows.items():
        with parsing.wrap_read_errors(path, f"YOLO text in line {line_number}"):
            boxes.append(_read_box(row[:5] if is_tracked else row, config, f"{path}, line {line_number}"))
    return EMPTY_RECORD._replace(boxes=tuple(boxes))


def format_yolo_text(record: Record, classes: Sequence[str]) -> str:
    """Return the content of the YOLO label file for `record`. A class's id is its index in `classes`."""
    lines = []
    for box in record.boxes:
        x1, y1, x2, y2 = map(float, box.xyxy)
        x, y = (x1 + x2) / 2 / record.width, (y1 + y2) / 2 / record.height
        width, height = (x2 - x1) / record.width, (y2 - y1) / record.height
        lines.append(f"{classes.index(box.label)} {x:.9f} {y:.9f} {width:.9f} {height:.9f}\n")
    return "".join(lines)


def _is_data_yaml(path: Path) -> bool:
    keys = {line.partition(":")[0] for line in parsing.read_lines(path, MAX_YAML_MIB)}
    return "names" in keys or {"nc", "train"} <= keys  # a model's YAML file has nc too


def _require_agreement(configs: dict[Path, YoloConfig]) -> YoloConfig | None:
    first = next(iter(configs.values()), None)
    if any(config != first for config in configs.values()):
        raise UserError(f"{' and '.join(map(str, configs))} disagree. Keep one, or give a YAML file's path.")
    return first


def _read_class_list(directory: Path) -> YoloConfig | None:
    paths = sorted(filter(is_names_file, directory.glob("[!.]*")))
    class_list = _require_agreement({path: YoloConfig(_read_class_lines(path), {}) for path in paths})
    # Label Studio's classes.txt has no ids, so only notes.json has those set by `category` attributes.
    names = _read_label_studio_notes(directory / "notes.json")
    if names and (class_list is None or list(names) != list(range(len(names)))):
        return YoloConfig(dict(sorted(names.items())), {})
    return class_list


def _read_class_lines(path: Path) -> dict[int, str]:
    """A class id is a line index, so a blank line keeps its id, unless the whole file is double-spaced."""
    lines = parsing.read_lines(path, MAX_YAML_MIB)
    if len(lines) % 2 == 0 and not any(lines[1::2]):
        lines = lines[::2]
    return {index: line for index, line in enumerate(lines) if line}


def _read_label_studio_notes(path: Path) -> dict[int, str]:
    if not path.is_file():
        return {}
    with parsing.wrap_read_errors(path, "Label Studio notes"):
        content = parsing.parse_json(path)
        categories = content.get("categories", ()) if isinstance(content, dict) else ()
        return {int(category["id"]): parsing.parse_class_name(category["name"]) for category in categories}


def _load_yaml(data: bytes) -> Any:
    """Load every scalar as a string, so that the classes `no`, `on` and `007` keep their names."""
    try:
        depth = aliases = 0
        for event in yaml.parse(data, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_YAML_DEPTH or aliases > MAX_YAML_ALIASES:
                raise ValueError(f"it exceeds {MAX_YAML_DEPTH} levels or {MAX_YAML_ALIASES} aliases")
        return yaml.load(data, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def _read_box(row: list[float], config: YoloConfig | None, location: str) -> Box:
    index, *values = row
    if not index.is_integer() or index < 0 or len(values) < 4:
        raise ValueError("expected a class number, then x, y, width and height or a polygon")
    if config and int(index) not in config.names:
        raise parsing.make_unknown_id_error(location, int(index), config.names)
    if (config and config.has_keypoints) or is_pose_row(row):
        values = values[:4]
    elif len(values) % 2:
        extra = values.pop()
        if extra < 0 or (extra > 1 and not extra.is_integer()):
            raise ValueError(
                f"the last column, {extra:g}, is neither a score nor a track id. "
                "If it is a rotation angle, give the box's four corners instead"
            )
    if max(map(abs, values)) >= 2:
        raise ValueError("coordinates must be fractions of the image's size, not pixels")
    label = config.names[int(index)] if config else str(int(index))
    if len(values) > 4:
        return Box(label, *compute_polygon_extent(values))
    x, y, width, height = values
    return Box(label, x - width / 2, y - height / 2, x + width / 2, y + height / 2)
