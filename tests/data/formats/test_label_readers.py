"""Parsing single label files of each format."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import (
    BOXES,
    CLASSES,
    SIZE,
    get_boxes,
    make_coco,
    make_cvat,
    make_label_studio,
    make_labelme,
    make_voc,
    make_yolo,
    write_files,
)
from PIL import Image

from mmfsod.data.formats import load_dataset
from mmfsod.data.formats.voc import read_voc_xml
from mmfsod.data.images import read_image
from mmfsod.errors import UserError

NAMES = {"classes.txt": "cat\ndög\n"}


def make_each_format(boxes):
    return [
        {"a.xml": make_voc(boxes)},
        {"a.txt": make_yolo(boxes), **NAMES},
        {"all.json": json.dumps(make_coco(boxes), indent=1)},
        {"a.json": json.dumps(make_labelme(boxes), indent=1)},
        {"annotations.xml": make_cvat(boxes)},
        {"project-1.json": json.dumps(make_label_studio(boxes), indent=1)},
    ]


def load_files(directory, files):
    return load_dataset(write_files(directory, {"a.jpg": SIZE, **files}))


def make_span_strategy(limit):
    ends = st.lists(st.integers(0, int(limit / 1.25)), min_size=2, max_size=2, unique=True)
    return ends.map(lambda make_subset_files: sorted(end * 1.25 for end in make_subset_files))


box = st.builds(
    lambda c, x, y: (c, x[0], y[0], x[1], y[1]), st.sampled_from(CLASSES), *map(make_span_strategy, SIZE)
)


@given(st.lists(box, min_size=1, max_size=4, unique=True))
def test_load_dataset_in_each_format_returns_same_boxes(tmp_path_factory, boxes):
    for files in make_each_format(boxes):
        dataset = load_files(tmp_path_factory.mktemp("same"), files)
        assert [get_boxes(record) for record in dataset.records] == [boxes]
        assert dataset.problems == []


@pytest.mark.parametrize("files", make_each_format(BOXES))
def test_load_dataset_with_bom_crlf_and_blank_lines_returns_same_boxes(tmp_path, files):
    dataset = load_files(
        tmp_path, {name: "\ufeff" + text.replace("\n", " \r\n\r\n") for name, text in files.items()}
    )
    assert (dataset.classes, get_boxes(dataset.records[0])) == (tuple(CLASSES), BOXES)


@pytest.mark.parametrize("files", make_each_format([("cat", 150, -30, 230, 50), ("cat", 210, 5, 220, 9)]))
def test_load_dataset_with_out_of_frame_boxes_clips_and_counts_them(tmp_path, files):
    dataset = load_files(tmp_path, files)
    assert get_boxes(dataset.records[0]) == [("cat", 150, 0, 200, 50)]
    assert dataset.problems == [
        "out-of-frame boxes clipped: 1 (first: a.jpg)",
        "boxes wholly outside their image dropped: 1 (first: a.jpg)",
    ]


def test_load_dataset_with_voc_click_drops_box_that_read_voc_xml_keeps(tmp_path):
    dataset = load_files(tmp_path, {"a.xml": make_voc([("cat", 9, 9, 10, 30)])})
    assert read_voc_xml(tmp_path / "a.xml")[2][0].xyxy == (9, 9, 10, 30)
    assert dataset.problems == ["zero-area boxes dropped: 1 (first: a.jpg)"]


def test_load_dataset_with_voc_subobjects_and_polygons_returns_objects_only(tmp_path):
    corners = "<bndbox><xmin>{0}</xmin><ymin>{0}</ymin><xmax>50</xmax><ymax>60</ymax></bndbox>"
    xml = f"""<annotation>
    <object><part><name>head</name>{corners.format(5)}</part>
      <name>person</name><difficult>1</difficult>{corners.format(1)}</object>
    <object><name>kite</name><polygon><pt><x>3</x><y>9</y></pt><pt><x>8</x><y>4</y></pt></polygon></object>
    <object><name>gone</name><deleted>1</deleted></object></annotation>"""
    (record,) = load_files(tmp_path, {"a.xml": xml}).records
    assert record.boxes == (("person", 0, 0, 50, 60, True, False), ("kite", 3, 4, 8, 9, False, False))
    assert (record.width, record.height) == SIZE


def test_load_dataset_with_yolo_row_variants_returns_boxes_and_verbatim_names(tmp_path):
    text = "0 0.1 0.2 0.5 0.2 0.3 0.6\n1.0 0.3 0.4 0.4 0.4 0.93\n"
    dataset = load_files(tmp_path, {"a.txt": text, "data.yaml": "names: {1: 007, 0: no}"})
    assert get_boxes(dataset.records[0]) == [("no", 20, 20, 100, 60), ("007", 20, 20, 100, 60)]
    pose = {"a.txt": "0 0.3 0.4 0.4 0.4 0.9 0.9 2", "data.yaml": "names: [cat]\nkpt_shape: [1, 3]"}
    assert get_boxes(load_files(tmp_path, pose).records[0]) == [("cat", 20, 20, 100, 60)]


def test_load_dataset_with_labelme_shapes_returns_extents(tmp_path):
    shapes = [
        {"label": "ball", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "cat", "group_id": 1, "points": [[0, 0], [9, 0], [5, 9]]},
        {"label": "cat", "group_id": 1, "points": [[20, 20], [30, 20], [25, 40]]},
        {"label": "nose", "shape_type": "point", "points": [[3, 3]]},
    ]
    dataset = load_files(tmp_path, {"a.json": {"shapes": shapes}})
    assert get_boxes(dataset.records[0]) == [("ball", 45, 45, 55, 55), ("cat", 0, 0, 30, 40)]
    assert dataset.classes == ("ball", "cat")


@pytest.mark.parametrize("super_category", ["pets", "cat"])
def test_load_dataset_with_roboflow_super_category_omits_it(tmp_path, super_category):
    content = make_coco(BOXES[:1])
    content["categories"] = [
        {"id": 0, "name": super_category, "supercategory": "none"},
        {"id": 1, "name": "cat", "supercategory": super_category},
    ]
    content["annotations"][0].update(category_id="1", bbox=[], segmentation=[[10, 20, 50, 30, 20, 80]])
    dataset = load_files(tmp_path, {"_annotations.coco.json": content})
    assert (dataset.classes, get_boxes(dataset.records[0])) == (("cat",), BOXES[:1])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("frame", ["stored", "upright"])
def test_load_dataset_with_rotated_image_returns_upright_boxes(tmp_path, orientation, frame):
    image, exif = Image.new("L", SIZE), Image.Exif()
    image.paste(255, BOXES[0][1:])
    exif[274] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    ys, xs = np.nonzero(read_image(tmp_path / "a.png")[..., 0])
    upright = [("cat", xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)]
    xml = make_voc(BOXES[:1]) if frame == "stored" else make_voc(upright, size=SIZE[::-1])
    (record,) = load_dataset(write_files(tmp_path, {"a.xml": xml})).training_part().records
    assert (get_boxes(record), record.width, record.height) == (upright, 100, 200)


def test_load_dataset_with_wrong_declared_size_rescales_or_raises(tmp_path):
    halved = load_files(tmp_path, {"a.xml": make_voc(BOXES[:1], size=(400, 200))})
    assert get_boxes(halved.records[0]) == [("cat", 5, 10, 25, 40)]
    for size in ((0, 0), (100, 200)):
        assert (
            get_boxes(load_files(tmp_path, {"a.xml": make_voc(size=size)}).training_part().records[0])
            == BOXES
        )
    with pytest.raises(UserError, match=r"500 x 500 .* 200 x 100"):
        load_files(tmp_path, {"a.xml": make_voc(size=(500, 500))}).training_part()


ENTITY = '<!DOCTYPE a [<!ENTITY e "cat">]>' + make_voc().replace("cat", "&e;")
INVALID_FILES = [
    ({"a.txt": "5 0.5 0.5 0.1 0.1", **NAMES}, r"line 1: Unknown class '5'.*0 \(cat\), 1 \(dög\)"),
    ({"a.txt": make_yolo() + "0 10 20 30 40", **NAMES}, "line 3: .*not pixels"),
    ({"a.txt": "0 0,5 0,5 0,1 0,1", **NAMES}, "line 1.*0,5"),
    ({"a.txt": make_yolo().encode("utf-16"), **NAMES}, "UTF-8"),
    ({"a.txt": make_yolo() + " " * (8 << 20), **NAMES}, "8 MiB"),
    ({"a.txt": make_yolo(), "data.yaml": "names: " + "[" * 5000}, "20 levels"),
    ({"a.txt": make_yolo(), "data.yaml": "a: &a x\nnames: [" + "*a," * 101 + "]"}, "100 aliases"),
    ({"a.xml": ENTITY}, "entities"),
    ({"a.xml": ENTITY.encode("utf-16")}, "entities"),
    ({"a.xml": make_voc().replace("50", "nan")}, "not a finite number"),
    ({"a.xml": make_voc(), "b.jpg": SIZE, "b.xml": ""}, r"b\.xml is not valid"),
    ({"all.json": json.dumps(make_coco())[:150]}, r"all\.json is not valid"),
    ({"all.json": '{"images": ' + "[" * 100_000}, "nested too deeply"),
    ({"all.json": make_coco() | {"categories": [{"id": 0, "name": "cat"}]}}, r"'7'.*0 \(cat\)"),
    (
        {"all.json": make_coco() | {"images": make_coco()["images"] + make_coco(name="b.jpg")["images"]}},
        "id 0 is given twice",
    ),
    ({"all.json": "// note\n" + json.dumps(make_coco())}, r"all\.json is not valid"),
    ({}, "No labelled images"),
]


@pytest.mark.parametrize(("files", "message"), INVALID_FILES)
def test_load_dataset_with_invalid_file_names_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load_files(tmp_path, files)
