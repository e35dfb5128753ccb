"""Detecting a label file's format from its first bytes."""

import re
from pathlib import Path

HEAD_BYTES = 1 << 20

# The first matching pattern decides.
_SIGNATURES = {
    ".json": {
        "labelme": rb'"shapes"\s*:\s*\[|"imageData"\s*:\s*"',
        "label-studio": (
            rb'\A\[(?=.*?"(data"\s*:\s*\{|result"\s*:\s*\[)).*?"(annotations|completions)"\s*:\s*\['
        ),
        "Label Studio JSON-MIN": rb'\A\[.*?"annotation_id"\s*:',
        "CreateML JSON": rb'\A\[(?=.*?"annotations"\s*:).*?"coordinates"\s*:\s*\{',
        "COCO panoptic JSON": rb'"segments_info"\s*:\s*\[',
        "VIA JSON": rb'"shape_attributes"\s*:\s*\{',
        "Datumaro JSON": rb'"categories"\s*:\s*\{\s*"label"\s*:\s*\{',
        "coco": rb'\A[^[].*?"(images|annotations)"\s*:\s*\[',
    },
    ".xml": {
        "voc": rb"<annotation[\s>]",
        "CVAT for video XML": rb"<track\s+id=",
        "cvat": rb"<annotations[\s>]",
    },
    ".csv": {"a CSV table of boxes": rb'\bxmin"?,"?ymin\b|\A[^,\n]+\.(?i:jpe?g|png)(,[\d.]+){4},'},
    ".txt": {
        "YOLO Keras text": rb"\A[^\n]+\.(?i:jpe?g|png) (\d+,){4}\d",
        "DOTA text": rb"^[ \t]*(-?[\d.]+[ \t]+){8}(?![nN]a[nN]|[iI]nf)[^-+\d.\s#]",
        "yolo": rb"^[ \t]*\d[\d.]*([ \t]+[-+\d.,eE]+){4}",
    },
}
# These are keyed by a display name, and are recognized only so that an error message can name them.
UNSUPPORTED_FORMATS = tuple(name for patterns in _SIGNATURES.values() for name in patterns if " " in name)


def detect_format(path: Path) -> str | None:
    """Return the label format that the start of the file shows, if any."""
    patterns = _SIGNATURES.get(path.suffix.lower())
    if not patterns or not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    matches = (name for name, regex in patterns.items() if re.search(regex, head, re.DOTALL | re.MULTILINE))
    format_name = next(matches, None)
    # In a large panoptic file, the list of images fills the head.
    is_panoptic = format_name == "coco" and path.name.startswith("panoptic_") and b'"bbox"' not in head
    return "COCO panoptic JSON" if is_panoptic else format_name
