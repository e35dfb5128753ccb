"""Whatever changes a box's meaning in an annotation tool's export is honored, or rejected by name."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import (
    BOXES,
    SIZE,
    get_boxes,
    make_coco,
    make_cvat,
    make_label_studio,
    make_labelme,
    make_multi_image_coco,
    make_region,
    make_voc,
    make_yolo,
    write_files,
)
from PIL import Image
from pycocotools import mask as coco_mask

from mmfsod.data.formats import load_dataset
from mmfsod.data.images import read_image
from mmfsod.errors import UserError

NAMES = {"classes.txt": "cat\ndög\n"}
CAT = BOXES[:1]  # (10, 20, 50, 80)
CAT_ROW = "0.15 0.5 0.2 0.6"
UNFLAGGED_POSE_ROW = f"0 {CAT_ROW} 0.1 0.3 0.2 0.7 0.15 0.5"
CAT_MASK = np.zeros(SIZE[::-1], np.uint8, order="F")
CAT_MASK[20:80, 10:50] = 1
CAT_RLE = {"size": SIZE[::-1], "counts": [1020, *[60, 40] * 39, 60, 15020]}


def load_files(directory, files):
    return load_dataset(write_files(directory, {"a.jpg": SIZE, **files}))


def make_coco_files(**annotation):
    content = make_coco(CAT)
    content["annotations"][0].update(annotation)
    return {"all.json": content}


def make_task_files(*regions):
    return {"tasks.json": make_label_studio([], regions=regions)}


@given(st.floats(-360, 360))
def test_load_dataset_with_rotated_box_returns_rotated_extent(tmp_path_factory, degrees):
    """A 60 x 20 box centered at (100, 50)."""
    radians, box = math.radians(degrees), [("cat", 70, 40, 130, 60)]
    corners = np.array([-30 - 10j, 30 - 10j, 30 + 10j, -30 + 10j]) * np.exp(1j * radians) + (100 + 50j)
    expected = (corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max())
    attribute = (
        f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    )
    robndbox = f"<robndbox><cx>100</cx><cy>50</cy><w>60</w><h>20</h><angle>{radians}</angle></robndbox>"
    x, y = corners[0].real / 2, corners[0].imag
    for files in (
        make_coco_files(bbox=[70, 40, 60, 20], attributes={"occluded": False, "rotation": degrees}),
        {"annotations.xml": make_cvat(box).replace("<box", f'<box rotation="{degrees}"')},
        {"a.xml": make_voc(box).replace("</object>", f"{attribute}</object>")},
        {"a.xml": f"<annotation><object><name>cat</name>{robndbox}</object></annotation>"},
        make_task_files(make_region(x=x, y=y, width=30, height=20, rotation=degrees, labels=["cat"])),
    ):
        (record,) = load_files(tmp_path_factory.mktemp("rotated"), files).records
        assert record.boxes[0].xyxy == pytest.approx(expected)


CAT_RECTANGLE = dict(x=5, y=20, width=20, height=60)
CAT_EXPORTS = {
    "coco-rle": make_coco_files(bbox=[], segmentation=CAT_RLE),
    "coco-compressed-rle": make_coco_files(
        bbox=None, segmentation=CAT_RLE | {"counts": coco_mask.encode(CAT_MASK)["counts"].decode()}
    ),
    "cvat-coco-mask": make_coco_files(iscrowd=1, segmentation=CAT_RLE, attributes={"occluded": False}),
    "cvat-ellipse": {
        "x.xml": make_cvat([], shapes='<ellipse label="cat" cx="30" cy="50" rx="30" ry="20" rotation="90"/>')
    },
    "cvat-mask": {
        "x.xml": make_cvat([], shapes='<mask label="cat" left="10" top="20" width="40" height="60"/>')
    },
    "cvat-group": {
        "x.xml": make_cvat(
            [],
            shapes='<polygon label="cat" group_id="1" points="10,20;15,20;15,25"/><tag label="day"/>'
            '<polygon label="cat" group_id="1" points="40,70;50,70;50,80"/>',
        )
    },
    "roboflow-voc": {
        "a.xml": make_voc([("cat", 10, 20, 51, 81)]).replace(
            "<size>", "<source><database>roboflow.ai</database></source><size>"
        )
    },
    "roboflow-yolov8-obb": {"a.txt": "0 0.05 0.2 0.25 0.2 0.25 0.8 0.05 0.8", **NAMES},
    "cvat-video-frame": {"x.xml": make_cvat(CAT, name="a")},
    "label-studio-polygon": make_task_files(
        make_region(points=[[5, 20], [25, 30], [10, 80]], polygonlabels=["cat"]),
        {"type": "choices", "value": {"choices": ["day"]}},
    ),
    "label-studio-ellipse": make_task_files(
        make_region(x=15, y=50, radiusX=15, radiusY=20, rotation=90, ellipselabels=["cat"])
    ),
    "label-studio-separate-labels": make_task_files(
        make_region(**CAT_RECTANGLE) | {"id": "r"},
        make_region(**CAT_RECTANGLE, labels=["cat"]) | {"id": "r"},
    ),
    "label-studio-no-size": make_task_files({"value": CAT_RECTANGLE | {"rectanglelabels": ["cat"]}}),
    "label-studio-signed-url": {
        "t.json": [make_label_studio(CAT)[0] | {"data": {"photo": "s3://b/a.jpg?X-Key=1.2"}}]
    },
    "label-studio-ground-truth": {
        "t.json": [
            make_label_studio()[0]
            | {
                "annotations": [
                    {"result": []},
                    make_label_studio(CAT)[0]["annotations"][0] | {"ground_truth": True},
                ]
            }
        ]
    },
    "label-studio-yolo-ids": {
        "labels/0a1b2c3d-a.txt": f"1 {CAT_ROW}",
        "notes.json": {"categories": [{"id": 1, "name": "cat"}, {"id": 0, "name": "dög"}]},
        **NAMES,
    },
    "labelme-sorted-keys": {
        "a.json": json.dumps(make_labelme(CAT) | {"imageData": "A" * (2 << 20)}, sort_keys=True)
    },
    "yolo-blank-name-line": {"a.txt": f"2 {CAT_ROW}", "classes.txt": "ant\n\ncat\nbee\n"},
    "yolo-yaml-without-names": {"a.txt": f"0 {CAT_ROW}", "data.yaml": "nc: 2", **NAMES},
    "yolo-pose": {"a.txt": f"0 {CAT_ROW} 0.15 0.5 1", **NAMES},
    "yolo-pose-even-length": {"a.txt": f"0 {CAT_ROW} 0.15 0.5 2 0 0 0", **NAMES},
    "yolo-track-id": {"a.txt": f"0 {CAT_ROW} 7", **NAMES},
    "yolo-declared-pose": {"a.txt": UNFLAGGED_POSE_ROW, "data.yaml": "names: [cat]\nkpt_shape: [3, 2]"},
    "yolo-score-and-track-id": {"a.txt": f"0 {CAT_ROW} 0.9 7", **NAMES},
    "invisible-characters": {"a.xml": make_voc([("\ufeffcat\u00a0\u200b", *CAT[0][1:])])},
}


@pytest.mark.parametrize("name", CAT_EXPORTS)
def test_load_dataset_with_tool_export_returns_ordinary_box(tmp_path, name):
    dataset = load_files(tmp_path, CAT_EXPORTS[name])
    (record,) = dataset.training_part().records
    assert (get_boxes(record), record.boxes[0].is_target, dataset.problems) == (CAT, True, [])


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        (
            {"a.json": make_labelme([*CAT, ("__ignore__", 1, 1, 9, 9), ("_background_", 2, 2, 9, 9)])},
            "reserved label",
        ),
        ({"a.json": {"shapes": [*make_labelme(CAT)["shapes"], {"label": "cat", "points": []}]}}, "zero-area"),
        ({"a.txt": make_yolo(CAT * 2), "classes.txt": "cat"}, "duplicate boxes dropped: 1"),
        ({"a.xml": make_voc(CAT), "panoptic.json": {"annotations": [{"segments_info": []}]}}, "panoptic"),
    ],
)
def test_load_dataset_with_non_objects_drops_and_counts_them(tmp_path, files, problem):
    dataset = load_files(tmp_path, files)
    assert (dataset.classes, get_boxes(dataset.training_part().records[0])) == (("cat",), CAT)
    assert problem in dataset.problems[0]


def test_load_dataset_with_empty_coco_bbox_counts_zero_area(tmp_path):
    dataset = load_files(tmp_path, make_coco_files(bbox=[], segmentation=[]))
    assert dataset.problems == ["zero-area boxes dropped: 1 (first: a.jpg)"]


def test_load_dataset_with_coco_flags_keeps_them(tmp_path):
    dataset = load_files(tmp_path, make_coco_files(iscrowd=1, ignore=1, segmentation=CAT_RLE))
    assert dataset.records[0].boxes == ((*CAT[0], True, True),)
    assert "only crowd boxes" in dataset.problems[0]


def test_load_dataset_with_border_polygon_is_not_read_as_pose(tmp_path):
    dataset = load_files(tmp_path, {"a.txt": "0 0.1 0.8 0.2 0.7 0.3 0.9 0 0.9 0.1 1", **NAMES})
    assert get_boxes(dataset.records[0]) == [("cat", 0, 70, 60, 100)]


def test_load_dataset_with_only_class_count_names_classes_by_id(tmp_path):
    assert load_files(tmp_path, {"a.txt": make_yolo(), "data.yaml": "nc: 3"}).classes == ("0", "1", "2")


def test_load_dataset_with_renamed_upload_finds_original_image(tmp_path):
    files = {"my cat (1).jpg": SIZE, "tasks.json": make_label_studio(name="my_cat_1.jpg")}
    assert load_files(tmp_path, files).training_part().records[0].name == "my cat (1).jpg"


@pytest.mark.parametrize(
    ("labels", "expected", "action"),
    [(["cat", "Cat", "cat"], ("cat",), "merged"), (["K", "k"], ("K", "k"), "kept apart")],
)
def test_load_dataset_with_case_variants_reports_them(tmp_path, labels, expected, action):
    dataset = load_files(
        tmp_path, {"a.xml": make_voc([(label, x, 0, 50, 50) for x, label in enumerate(labels)])}
    )
    assert dataset.classes == expected
    assert f"differ only in case, {action}: 1" in dataset.problems[0]


OVERFLOWING = [("cat", x, 10, x + x + 20, 70) for x in (100, 120, 140)]
REJECTED_EXPORTS = [
    (make_coco_files(bbox=[10, 20, 50, 80], area=2400), "corner coordinates"),
    ({"all.json": make_coco(OVERFLOWING)}, "corner coordinates"),
    (make_coco_files(bbox=[0.5, 0.25, 0.6, 0.4]), "expects pixels"),
    ({"a.xml": make_voc([("cat", -0.9, -0.8, 0.5, 0.5)])}, "expects pixels"),
    (make_coco_files(bbox=[10, 20, 40, 60, 0.5]), "rotation"),
    ({"a.txt": f"0 {CAT_ROW} -0.7", **NAMES}, "rotation angle"),
    ({"a.txt": f"0 {CAT_ROW} 45", **NAMES}, "rotation angle"),
    ({"a.txt": f"0 {CAT_ROW} 37\n0 0.5 0.5 0.1 0.1 37", **NAMES}, "rotation angle"),
    ({"a.txt": "0 0.7 0.6 0.2 0.3 0.65 0.5 0.75 0.7 0 0 0.7 0.6", **NAMES}, r"kpt_shape: \[4, 2\]"),
    ({"_annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n"}, "CSV table"),
    ({"_annotations.csv": "a.jpg,10,20,50,80,cat\n"}, "CSV table"),
    ({"_annotations.txt": "a.jpg 10,20,50,80,0\n", "_classes.txt": "cat"}, "YOLO Keras"),
    ({"default.json": {"categories": {"label": {}}, "items": [{"annotations": []}]}}, "Datumaro"),
    ({"labelTxt/a.txt": "10 20 50 20 50 80 10 80 cat 0", "data.yaml": "names: [cat]"}, "DOTA"),
    ({"a.txt": "10 20 50 20 50 80 10 80 cat 0"}, "DOTA"),
    ({"x.xml": '<annotations><track id="0" label="cat"/></annotations>'}, "CVAT for video"),
    ({"x.json": [{"image": "a.jpg", "annotation_id": 1, "label": []}]}, "JSON-MIN"),
    ({"a.json": [{"image": "a.jpg", "annotations": [{"coordinates": {"x": 1}}]}]}, "CreateML"),
    (make_task_files(make_region(rle=[0], brushlabels=["cat"])), "task 1 has a brush mask"),
    ({"tasks.json": make_label_studio() + make_label_studio(CAT)}, "labelled twice"),
    ({"all.json": make_multi_image_coco({"a.jpg": BOXES, "./a.jpg": CAT})}, "labelled twice"),
]


@pytest.mark.parametrize(("files", "message"), REJECTED_EXPORTS)
def test_training_part_with_unsupported_export_names_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load_files(tmp_path, files).training_part()


def write_oriented_image(path, orientation):
    """Paint `CAT` on the stored pixels, and return its box in the upright image."""
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(CAT_MASK * 255).save(path, exif=exif)
    ys, xs = np.nonzero(read_image(path)[..., 0])
    return [("cat", int(xs.min()), int(ys.min()), int(xs.max()) + 1, int(ys.max()) + 1)]


@pytest.mark.parametrize("tool", ["ignores-exif", "applies-exif", "label-studio"])
def test_load_dataset_with_every_orientation_puts_boxes_on_objects(tmp_path, tool):
    expected = {f"{n}.png": write_oriented_image(tmp_path / f"{n}.png", n) for n in range(1, 9)}
    content = make_multi_image_coco(dict.fromkeys(expected, CAT) if tool == "ignores-exif" else expected)
    if tool == "applies-exif":
        for image in content["images"][4:]:
            image.update(width=SIZE[1], height=SIZE[0])
    if tool == "label-studio":
        content["info"] = {"contributor": "Label Studio"}
    records = load_dataset(write_files(tmp_path, {"all.json": content})).training_part().records
    assert {record.name: get_boxes(record) for record in records} == expected


def test_load_dataset_with_undecidable_orientation_reports_assumption(tmp_path):
    write_oriented_image(tmp_path / "a.png", 3)
    dataset = load_dataset(write_files(tmp_path, {"a.xml": make_voc(CAT)}))
    assert get_boxes(dataset.records[0]) == CAT
    assert "assumed upright: 1" in dataset.problems[0]


@given(
    st.tuples(*[st.floats(0.2, 0.8)] * 2),
    st.tuples(*[st.floats(0.01, 0.19)] * 2),
    st.floats(0, 2 * math.pi),
    st.integers(4, 12),
)
def test_load_dataset_with_convex_polygon_is_not_rejected(tmp_path_factory, center, radii, phase, count):
    angles = phase + np.arange(count) * 2 * math.pi / count
    vertices = np.stack([np.cos(angles), np.sin(angles)], 1) * radii + center
    files = {"a.txt": f"0 {' '.join(map(str, vertices.ravel()))}\n" * 2, **NAMES}
    (record,) = load_files(tmp_path_factory.mktemp("polygon"), files).records
    assert record.boxes[0].xyxy == pytest.approx((*vertices.min(0) * SIZE, *vertices.max(0) * SIZE))
