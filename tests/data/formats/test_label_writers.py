from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import BOXES, CLASSES, SIZE, get_boxes, write_files
from pycocotools.coco import COCO

from mmfsod.data.formats import load_dataset
from mmfsod.data.formats.coco import read_coco_json, write_coco_json
from mmfsod.data.formats.writers import LABEL_FORMATS, open_label_writer
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.errors import UserError

coordinate = st.floats(-1e4, 1e4)
box = st.builds(Box, st.sampled_from(CLASSES), *[coordinate] * 4, st.booleans(), st.booleans())


@given(st.lists(st.lists(box, max_size=4), max_size=3))
def test_write_coco_json_with_any_boxes_round_trips_exactly(tmp_path_factory, images):
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    records = [
        Record(f"é{i}.jpg", Path(f"x/{i}.jpg").absolute(), 9, 7, tuple(b)) for i, b in enumerate(images)
    ]
    labels = LabelSet(("unused", *CLASSES), records)
    write_coco_json(path, labels)
    assert read_coco_json(path) == labels
    assert len(COCO(path).getAnnIds()) == sum(map(len, images))


NAMES = [
    "a.jpg",
    "a.png",
    "A.jpg",
    "a.jpg.png",
    "../../up.jpg",
    "/top.jpg",
    "C:\\x\\..\\y.jpg",
    "..",
    ".hidden.jpg",
]
NAMES += ["classes.jpg", "train.jpg", "val/b.jpg", "é" * 300 + ".jpg", "nul\0.jpg"]


@pytest.mark.parametrize("format", LABEL_FORMATS)
def test_label_writer_with_unusual_names_stays_in_directory_and_round_trips(tmp_path, format):
    directory, expected = tmp_path / "deep" / "er" / "out", []
    with open_label_writer(format, directory, CLASSES) as writer:
        for index, name in enumerate(NAMES):
            path = tmp_path / "images" / f"{index}{Path(name).suffix or '.jpg'}"
            write_files(path.parent, {path.name: (SIZE[0] + index, SIZE[1])})
            expected.append(BOXES[: index % 3])
            writer.add(Record(name, path, SIZE[0] + index, SIZE[1], tuple(Box(*b) for b in expected[-1])))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.is_relative_to(directory) or path.parent.name == "images" for path in files)
    dataset = load_dataset(directory)
    records = sorted(dataset.training_part().records, key=lambda record: record.width)
    assert ([get_boxes(record) for record in records], dataset.problems) == (expected, [])


@pytest.mark.parametrize("format", LABEL_FORMATS)
def test_label_writer_with_existing_labels_raises(tmp_path, format):
    with open_label_writer(format, tmp_path, CLASSES) as writer:
        writer.add(Record("a.jpg", Path("a.jpg"), *SIZE, (Box(*BOXES[0]),)))
        with pytest.raises(UserError, match="known classes are: cat, dög"):
            writer.add(Record("b.jpg", Path("b.jpg"), *SIZE, (Box("cow", 0, 0, 5, 5),)))
    with pytest.raises(UserError, match="never overwritten"), open_label_writer(format, tmp_path, CLASSES):
        pass
