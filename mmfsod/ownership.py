"""The rule that decides which files mmfsod generated, and may therefore skip as input or replace.

Ownership belongs to a file, never to its directory, and a name alone proves nothing. A file is generated if
it has the name and the content of an mmfsod output. It is replaceable if, in addition, it still has the
checksum recorded in its directory's manifest, where there is one: a user's edits are never overwritten.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from mmfsod.errors import UserError
from mmfsod.files import compute_file_checksum

MANIFEST_FILE = ".mmfsod.sha256"
LABEL_EXPORT_NAMES = ("coco", "yolo", "voc")
DRAWING_SUFFIXES = (".detections.jpg", ".detections.mp4")
# An MP4 "free" box at the end of the file. JPEG decoders stop before it.
DRAWING_MARK = b"\0\0\0\x17freedrawn by mmfsod"

# Users are meant to edit exported labels, so the manifest has a comment instead of their checksum.
LABEL_EXPORT_ENTRY = "# label export"
# Each command that replaces one of these has first read it or checked it against a checkpoint.
_EDITABLE_FILES = ("config.json", "log.jsonl", "results.json")
_HEAD_BYTES = 1 << 16


def is_generated_file(path: Path) -> bool:
    """Return whether `path` is a run file, result, report, figure or drawing, which is never input.

    Only a file with the name of an output is opened, so this is cheap enough for every file of a data set.
    """
    if path.name.endswith(DRAWING_SUFFIXES):
        return is_drawing(path)
    recognize = _RECOGNIZERS.get(path.name) or (_is_figure if path.suffix == ".pdf" else None)
    if recognize is None or not path.is_file():
        return False
    try:
        return recognize(path) or read_manifest(path.parent).get(path.name) == compute_file_checksum(path)
    except OSError:
        return False


def is_drawing(path: Path) -> bool:
    """Return whether `path` is an image or a video that ends with `DRAWING_MARK`."""
    if not (path.name.endswith(DRAWING_SUFFIXES) and path.is_file()):
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(DRAWING_MARK), 0))
        return file.read() == DRAWING_MARK


def is_label_export(directory: Path) -> bool:
    """Return whether `directory` holds the output of `predict --labels` and is still beside its predictions.

    Once it is moved or renamed, it is the user's data set.
    """
    if directory.name not in LABEL_EXPORT_NAMES or not directory.is_dir():
        return False
    manifest = read_manifest(directory.parent)
    if manifest.get(directory.name) == LABEL_EXPORT_ENTRY:
        return True
    if "predictions.json" in manifest or not is_generated_file(directory.with_name("predictions.json")):
        return False
    match directory.name:  # Written without a manifest.
        case "coco":
            return _has_coco_layout(directory / "annotations.json")
        case "yolo":
            return _matches_head(directory / "data.yaml", r"train: images\s+val: images\s+names:")
        case _:
            return {path.name for path in directory.glob("[!.]*")} <= {"Annotations", "JPEGImages"}


def is_modified(path: Path) -> bool:
    """Return whether `path` differs from its recorded checksum. A file without one counts as unmodified."""
    if path.name.endswith(DRAWING_SUFFIXES):  # They have none; skip reading the manifest for each.
        return False
    expected = read_manifest(path.parent).get(path.name)
    return expected is not None and path.is_file() and compute_file_checksum(path) != expected


def is_replaceable(path: Path) -> bool:
    """Return whether writing `path` would destroy no user data."""
    if path.name in LABEL_EXPORT_NAMES and path.is_dir() and not path.is_symlink():
        return not any(path.iterdir())
    if not path.exists(follow_symlinks=False):
        return True
    return is_generated_file(path) and (path.name in _EDITABLE_FILES or not is_modified(path))


def validate_replaceable(directory: Path, names: Iterable[str]) -> None:
    """Raise `UserError` unless each of `names`, which are paths relative to `directory`, is replaceable."""
    for path in (directory / name for name in names):
        if is_replaceable(path):
            continue
        if path.name in LABEL_EXPORT_NAMES:
            cause = "exists, and labels are never overwritten"
        elif is_modified(path):
            cause = "was edited or damaged after mmfsod wrote it"
        else:
            cause = "is not from mmfsod"
        raise UserError(f"{path} {cause}. Move it, or choose another output directory.")


def read_manifest(directory: Path) -> dict[str, str]:
    """Return the recorded SHA-256 of each file in `directory` by name. Malformed lines are ignored."""
    try:
        text = (directory / MANIFEST_FILE).read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError, NotADirectoryError:
        return {}
    entries = re.findall(rf"^([0-9a-f]{{64}}|{LABEL_EXPORT_ENTRY})  (.+)$", text, re.MULTILINE)
    return {name: checksum for checksum, name in entries}


def format_manifest(checksums: dict[str, str]) -> str:
    """Return the manifest's text, in the format that `sha256sum --check` reads."""
    return "".join(f"{checksum}  {name}\n" for name, checksum in sorted(checksums.items()))


def _read_head(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace")


def _matches_head(path: Path, pattern: str) -> bool:
    return re.match(pattern, _read_head(path), re.DOTALL) is not None


def _parse_object(text: str) -> dict[str, Any]:
    """Return the JSON object at the start of `text`, or an empty one."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text.lstrip())
    except ValueError, RecursionError:
        return {}
    return value if isinstance(value, dict) else {}


def _read_object(path: Path) -> dict[str, Any]:
    return _parse_object(path.read_text(encoding="utf-8-sig", errors="replace")) if path.is_file() else {}


def _has_keys(path: Path, *keys: str) -> bool:
    return _read_object(path).keys() >= set(keys)


def _has_coco_layout(path: Path) -> bool:
    content = _read_object(path)
    return list(content) == ["info", "categories", "images", "annotations"] and content["info"] == {}


def _is_config(path: Path) -> bool:
    return _has_keys(path, "recipe", "stage", "model", "schedule")


def _is_log(path: Path) -> bool:
    has_log_rows = not path.stat().st_size or list(_parse_object(_read_head(path)))[:2] == ["step", "lr"]
    return has_log_rows and _is_config(path.with_name("config.json"))


def _is_metrics(path: Path) -> bool:
    return _has_keys(path, "metric", "per_class", "novel")


def _is_predictions(path: Path) -> bool:
    before, bracket, entries = _read_head(path).partition("[")
    keys = _parse_object(entries).keys() - {"image_id", "category_id"}
    has_entries = keys == {"file_name", "category", "bbox", "score"} or entries.strip() == "]"
    return bool(bracket) and not before.strip() and has_entries


def _is_report(path: Path) -> bool:
    return _matches_head(path, r"<!doctype html>.{0,200}<title>mmfsod report: ")


def _is_figure(path: Path) -> bool:
    report = path.parent.parent / "report.html"
    return (
        path.parent.name == "figures"
        and _is_report(report)
        and f'href="figures/{path.name}"'.encode(errors="replace") in report.read_bytes()
        and b"Matplotlib" in path.read_bytes()
    )


def _is_table(path: Path) -> bool:
    first_lines = {
        ".md": r"\| \w+ \|[^\n]* mean of \d+ \|",
        ".csv": '"measure","recipe","kind",',
        ".tex": r"% Needs \\usepackage\{booktabs,adjustbox\}",
    }
    return _matches_head(path, first_lines[path.suffix])


# A file in a common format, such as COCO's, counts as generated only beside its companion output.
_RECOGNIZERS: dict[str, Callable[[Path], bool]] = {
    "config.json": _is_config,
    "shots.json": lambda path: _is_config(path.with_name("config.json")) and _has_coco_layout(path),
    "log.jsonl": _is_log,
    "metrics.json": _is_metrics,
    "predictions.json": _is_predictions,
    "test_labels.json": lambda path: _is_metrics(path.with_name("metrics.json")) and _has_coco_layout(path),
    "counts.csv": lambda _: False,  # A user's table can look the same, so only the manifest counts.
    "results.json": lambda path: _has_keys(path, "protocol", "cells"),
    **dict.fromkeys(["results.md", "results.csv", "results.tex"], _is_table),
    "report.html": _is_report,
}
