"""Finding labels, subsets and images from a path."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from label_files import BOXES, SIZE, get_boxes, make_coco, make_labelme, make_voc, make_yolo, write_files

from mmfsod.data.formats import load_dataset
from mmfsod.data.formats.coco import write_coco_json
from mmfsod.data.records import LabelSet, Record
from mmfsod.errors import UserError

NAMES = "cat\ndög\n"
YAML = "names: [cat, dög]\n"


def make_subset_files(image, label, content):
    """Return a training and a validation image of the same name, with two boxes and with one."""
    files = {}
    for subset, boxes in (("train", BOXES), ("valid", BOXES[:1])):
        files |= {image.format(subset): SIZE, label.format(subset): content(boxes)}
    return files


ULTRALYTICS = make_subset_files("images/{}/a.jpg", "labels/{}/a.txt", make_yolo)
ROBOFLOW = make_subset_files("{}/images/a.jpg", "{}/labels/a.txt", make_yolo)
TWO_SUBSETS = {
    "ultralytics": {
        **ULTRALYTICS,
        "pets.yaml": YAML + "path: ../gone\ntrain: images/train\nval: images/valid",
    },
    "roboflow-yolo": {**ROBOFLOW, "data.yaml": YAML + "train: ../train/images\nval: ../valid/images\ntest:"},
    "windows-yaml": {
        **ROBOFLOW,
        "data.yaml": YAML + "train: C:\\d\\train\\images\nval: [C:\\d\\val\\images]",
    },
    "cvat-ultralytics": {
        **ULTRALYTICS,
        "data.yaml": YAML + "path: .\nTrain: Train.txt\nValidation: Validation.txt",
        "Train.txt": "data/images/train/a.jpg",
        "Validation.txt": "data/images/valid/a.jpg",
    },
    "cvat-darknet": {
        **make_subset_files("obj_{}_data/a.PNG", "obj_{}_data/a.txt", make_yolo),
        "obj.names": NAMES,
        "train.txt": "data/obj_train_data/a.PNG",
        "valid.txt": "data/obj_valid_data/a.PNG",
    },
    "roboflow-darknet": make_subset_files("{}/a.jpg", "{}/a.txt", make_yolo)
    | {f"{p}/_darknet.labels": NAMES for p in ("train", "valid")},
    "roboflow-coco": make_subset_files("{}/a.jpg", "{}/_annotations.coco.json", make_coco),
    "roboflow-voc": make_subset_files("{}/a.jpg", "{}/a.xml", make_voc),
    "cvat-coco": make_subset_files("images/{}/a.jpg", "annotations/instances_{}.json", make_coco),
    "coco": make_subset_files("{}2017/a.jpg", "annotations/instances_{}2017.json", make_coco)
    | {"annotations/captions_train2017.json": {"images": []}},
    "labelme": make_subset_files(
        "{}/img/a.jpg", "{}/ann/a.json", lambda boxes: make_labelme(boxes, "..\\img\\a.jpg")
    ),
}
ONE_SUBSET = {
    "label-studio-coco": {"result.json": make_coco(name="/data/upload/1/a%20b.jpg"), "images/a b.jpg": SIZE},
    "label-studio-yolo": {
        "labels/a.txt": make_yolo(),
        "images/a.jpg": SIZE,
        "classes.txt": NAMES,
        "notes.json": {"categories": []},
    },
    "cvat-voc": {
        "Annotations/a.xml": make_voc(),
        "JPEGImages/a.jpg": SIZE,
        "ImageSets/Main/default.txt": "a",
    },
    "wrong-filename": {"a.xml": make_voc(name="b.jpg"), "a.JPG": SIZE, "b.jpg": (9, 9)},
    "renamed-label": {"1.xml": make_voc(name="D:\\x\\a.jpg"), "a.jpg": SIZE},
    "two-extensions": {"a.xml": make_voc(name="a.png"), "a.png": SIZE, "a.jpg": (9, 9)},
    "accents": {"x.json": make_coco(name="C:\\Users\\caf\u00e9.jpg"), "pics/cafe\u0301.JPG": SIZE},
    "masks": {"Annotations/a.xml": make_voc(), "JPEGImages/a.jpg": SIZE, "SegmentationClass/a.png": (9, 9)},
    "mac-zip": {"d/a.xml": make_voc(), "d/a.jpg": SIZE, "d/._a.xml": b"\0", "__MACOSX/d/a.xml": b"\0"},
    "run-inside": {"x.json": make_coco(), "a.jpg": SIZE, "run/shots.json": make_coco(BOXES[:1])},
    "not-labelled-yet": {
        "a.txt": make_yolo(),
        "classes.txt": NAMES,
        "a.jpg": SIZE,
        "b.jpg": SIZE,
        "c.jpg": SIZE,
    },
}


@pytest.mark.parametrize("layout", TWO_SUBSETS)
def test_load_dataset_with_two_subsets_separates_training_and_evaluation(tmp_path, layout):
    dataset = load_dataset(write_files(tmp_path / "download" / "pets", TWO_SUBSETS[layout]).parent)
    (train,), (val,) = dataset.training_part().records, dataset.get_evaluation_subset().records
    assert (get_boxes(train), get_boxes(val), dataset.problems) == (BOXES, BOXES[:1], [])
    assert train.name != val.name
    assert "valid" in str(val.path.relative_to(tmp_path))
    assert dataset.get_subset("valid").records == [val]


@pytest.mark.parametrize("layout", ONE_SUBSET)
def test_load_dataset_with_one_subset_trains_and_evaluates_on_it(tmp_path, layout):
    dataset = load_dataset(write_files(tmp_path, ONE_SUBSET[layout]))
    (record,) = dataset.training_part().records
    assert (get_boxes(record), (record.width, record.height)) == (BOXES, SIZE)
    assert dataset.get_evaluation_subset().records == [record]


@pytest.mark.parametrize(
    ("layout", "path"),
    [
        ("ultralytics", "labels/valid"),
        ("ultralytics", "images/valid"),
        ("roboflow-yolo", "valid"),
        ("roboflow-yolo", "valid/labels/a.txt"),
        ("cvat-darknet", "valid.txt"),
        ("cvat-ultralytics", "Validation.txt"),
        ("coco", "annotations/instances_valid2017.json"),
        ("coco", "valid2017"),
        ("labelme", "valid/ann"),
    ],
)
def test_load_dataset_with_subset_path_returns_only_that_subset(tmp_path, layout, path):
    (record,) = load_dataset(write_files(tmp_path, TWO_SUBSETS[layout]) / path).training_part().records
    assert get_boxes(record) == BOXES[:1]


@pytest.mark.parametrize("layout", TWO_SUBSETS)
def test_load_dataset_with_separate_image_directory_finds_images(tmp_path, layout):
    files = TWO_SUBSETS[layout]
    image_directory = write_files(tmp_path / "there", {name: SIZE for name in files if files[name] == SIZE})
    labels = write_files(tmp_path / "here", {name: files[name] for name in files if files[name] != SIZE})
    with pytest.raises(UserError, match="--images"):
        load_dataset(labels).training_part()
    (record,) = load_dataset(labels, image_directory).get_evaluation_subset().records
    assert get_boxes(record) == BOXES[:1]
    assert "valid" in str(record.path.relative_to(image_directory))


@pytest.mark.parametrize(
    "text",
    ["path: {0}\ntrain: images/train\nval: images/valid", "train: {0}/images/train\nval: {0}/images/valid"],
)
def test_load_dataset_with_yaml_outside_data_directory_follows_its_paths(tmp_path, text):
    data = write_files(tmp_path / "data", ULTRALYTICS)
    dataset = load_dataset(write_files(tmp_path / "configs", {"x.yaml": YAML + text.format(data)}) / "x.yaml")
    assert get_boxes(dataset.get_evaluation_subset().records[0]) == BOXES[:1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train/a.xml": make_voc(), "val/a.jpg": SIZE}, "is not in"),
        ({"Annotations/a.xml": make_voc(), "JPEGImages/b.jpg": SIZE, "masks/a.png": SIZE}, "is not in"),
        ({"a.txt": make_yolo(), "a.jpg": SIZE, "a.png": SIZE}, "may mean"),
        ({"x.json": make_coco(), "day/a.jpg": SIZE, "night/a.jpg": SIZE}, "may mean"),
        ({"a.xml": make_voc(), "b.xml": make_voc(BOXES[:1]), "a.jpg": SIZE}, "labelled twice"),
        ({"a.xml": make_voc(), "a.jpg": b"oops"}, "cannot be read as an image"),
    ],
)
def test_training_part_with_missing_or_ambiguous_image_raises(tmp_path, files, message):
    dataset = load_dataset(write_files(tmp_path, files))
    assert message in " ".join(dataset.problems)
    assert len(dataset.training_part(need_images=False).records) == 1
    with pytest.raises(UserError, match=message):
        dataset.training_part()


def test_evaluation_subset_with_missing_yolo_label_treats_image_as_empty(tmp_path):
    dataset = load_dataset(write_files(tmp_path, TWO_SUBSETS["ultralytics"] | {"images/valid/b.jpg": SIZE}))
    assert [len(record.boxes) for record in dataset.get_evaluation_subset().records] == [1, 0]


def test_training_part_with_validation_in_trainval_excludes_it(tmp_path):
    files = {f"JPEGImages/{name}.jpg": SIZE for name in "abc"} | {
        f"Annotations/{n}.xml": make_voc() for n in "abc"
    }
    write_files(tmp_path, files | {"ImageSets/Main/trainval.txt": "a\nb", "ImageSets/Main/val.txt": "b\nz"})
    dataset = load_dataset(tmp_path)
    assert [record.name for record in dataset.training_part().records] == ["a.jpg"]
    assert [line.partition(" (")[0] for line in dataset.problems] == [
        "listed images with no label file, left out: 1",
        "label files in no subset, left out: 1",
    ]


def test_training_part_with_missing_train_directory_raises(tmp_path):
    files = {name: content for name, content in TWO_SUBSETS["roboflow-yolo"].items() if "train" not in name}
    with pytest.raises(UserError, match="train subset"):
        load_dataset(write_files(tmp_path, files)).training_part()


@pytest.mark.parametrize("content", [None, "", "// note\n" + json.dumps(make_coco())])
def test_training_part_with_missing_or_damaged_labels_raises(tmp_path, content):
    path = write_files(tmp_path, TWO_SUBSETS["roboflow-coco"]) / "train" / "_annotations.coco.json"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(UserError, match=r"train subset|not valid COCO"):
        load_dataset(tmp_path).training_part()


def test_load_dataset_with_file_of_other_format_reports_it(tmp_path):
    dataset = load_dataset(write_files(tmp_path, TWO_SUBSETS["roboflow-voc"] | {"log.txt": "1 20 30 40 50"}))
    assert dataset.format == "voc"
    assert dataset.problems == [f"yolo label files not read: 1 (first: {tmp_path / 'log.txt'})"]


def test_load_dataset_with_symlink_loop_terminates(tmp_path):
    (write_files(tmp_path, ONE_SUBSET["cvat-voc"]) / "JPEGImages" / "loop").symlink_to(tmp_path)
    assert len(load_dataset(tmp_path).training_part().records) == 1


@pytest.mark.parametrize(
    ("name", "sizes", "classes"),
    [
        ("bccd", (292, 72), 3),
        ("aquarium", (30, 2), 7),
        ("coco-mini", (30, 16), 80),
        ("voc07-mini", (89, 38), 20),
    ],
)
def test_load_dataset_with_public_data_returns_known_sizes(real_data, name, sizes, classes):
    dataset = load_dataset(real_data / name)
    assert (len(dataset.training_part().records), len(dataset.get_evaluation_subset().records)) == sizes
    assert len(dataset.classes) == classes


def test_inspect_without_torch_counts_every_subset(real_data):
    script = "import sys; from mmfsod.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "inspect", real_data / "voc07-mini", "--json"]
    summary = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    files = list((real_data / "voc07-mini").rglob("*.xml"))
    names = [name.text for path in files for name in ElementTree.parse(path).findall("object/name")]
    assert summary == {"images": len(files), "boxes": {n: names.count(n) for n in names}, "problems": []}


def test_load_dataset_with_label_like_parent_does_not_search_above_it(tmp_path):
    write_files(tmp_path, {"holiday/a.jpg": SIZE, "voc-project/export/a.xml": make_voc()})
    with pytest.raises(UserError, match="--images"):
        load_dataset(tmp_path / "voc-project" / "export").training_part()


def make_coco_with_path(path):
    content = make_coco()
    content["images"][0]["path"] = str(path)
    return content


@pytest.mark.parametrize(
    ("labels", "image", "is_copy"),
    [
        ("x.json", "a.jpg", True),
        ("x.json", "images/a.jpg", True),
        ("x.json", "day/a.jpg", True),
        ("annotations/x.json", "images/a.jpg", True),
        ("x.json", "night/a.jpg", False),
    ],
)
def test_load_dataset_with_absolute_coco_path_prefers_local_copy(tmp_path, labels, image, is_copy):
    original = write_files(tmp_path, {"original/day/a.jpg": SIZE}) / "original/day/a.jpg"
    copy = write_files(tmp_path / "copy", {labels: make_coco_with_path(original), image: SIZE})
    for path in (copy, copy / labels):
        assert load_dataset(path).records[0].path == (copy / image if is_copy else original)


def test_load_dataset_with_evaluation_output_beside_other_images_keeps_absolute_path(tmp_path):
    original = write_files(tmp_path, {"val/a.jpg": SIZE, "train/a.jpg": SIZE}) / "val/a.jpg"
    write_files(tmp_path, {"train/metrics.json": {"metric": "coco", "per_class": {}, "novel": []}})
    labels = tmp_path / "train/test_labels.json"
    write_coco_json(labels, LabelSet((), [Record("a.jpg", original, *SIZE)]))
    assert load_dataset(labels).records[0].path == original


@pytest.mark.parametrize(
    "labels",
    [
        {"a.txt": make_yolo(), "classes.txt": NAMES},
        {"a.xml": make_voc(name="")},
        {"a.json": make_labelme()},
        {"x.json": make_coco()},
    ],
)
def test_load_dataset_with_heic_and_converted_jpeg_uses_jpeg(tmp_path, labels):
    dataset = load_dataset(write_files(tmp_path, labels | {"a.jpg": SIZE, "a.HEIC": b"original"}))
    assert ([record.name for record in dataset.records], dataset.problems) == (["a.jpg"], [])
