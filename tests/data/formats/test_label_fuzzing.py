"""Fuzz tests: any label file gives valid boxes or a UserError."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import (
    SIZE,
    make_coco,
    make_cvat,
    make_label_studio,
    make_labelme,
    make_voc,
    make_yolo,
    write_files,
)

from mmfsod.data.formats import load_dataset
from mmfsod.errors import UserError

YOLO = {
    "train/a.txt": make_yolo(),
    "data.yaml": "path: .\ntrain: train\nval: [v.txt]\nnames: {0: cat, 1: b}\n",
}
YOLO["v.txt"] = "train/a.jpg\n"
SAMPLES = {
    "x.json": {"x.json": json.dumps(make_coco())},
    "a.json": {"a.json": json.dumps(make_labelme())},
    "tasks.json": {"tasks.json": json.dumps(make_label_studio())},
    "annotations.xml": {"annotations.xml": make_cvat()},
    "a.xml": {"a.xml": make_voc()},
    **dict.fromkeys(YOLO, YOLO),
}
TOKENS = [
    "",
    "null",
    "[]",
    "{}",
    "[[1]]",
    '""',
    "true",
    "-1",
    "0",
    "1e999",
    "1e308",
    "-1e308",
    "NaN",
    "9" * 400,
]
TOKENS += [
    '"\\ud800"',
    '"\\u0000.jpg"',
    '"\\0"',
    "\0",
    '"../"',
    "*a",
    "&a",
    "!!set",
    "<a/>",
    "x" * 300 + ".txt",
    "\n",
]
edits = st.lists(
    st.tuples(st.integers(0, 999), st.sampled_from(TOKENS) | st.text(max_size=4)), min_size=1, max_size=3
)


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=150)
@given(edits=edits, is_whole_directory=st.booleans())
def test_load_dataset_with_mutated_file_returns_valid_boxes_or_user_error(
    tmp_path_factory, name, edits, is_whole_directory
):
    tokens = [token for token in re.split(r'("[^"]*"|\[[^][]*\]|[\w./]+)', SAMPLES[name][name]) if token]
    for index, text in edits:
        tokens[index % len(tokens)] = text
    directory = tmp_path_factory.getbasetemp() / f"fuzz-{list(SAMPLES).index(name)}"
    image = "train/a.jpg" if name in YOLO else "a.jpg"
    write_files(directory, {**SAMPLES[name], name: "".join(tokens), image: SIZE})
    try:
        records = load_dataset(directory if is_whole_directory else directory / name).training_part().records
    except UserError as error:
        assert str(directory) in str(error)
        return
    assert all(0 <= b.x1 < b.x2 <= SIZE[0] and 0 <= b.y1 < b.y2 <= SIZE[1] for r in records for b in r.boxes)
