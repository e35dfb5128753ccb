"""Which images train: none that is unlabeled, and none that is declared as validation or test."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import (
    BOXES,
    SIZE,
    make_coco,
    make_cvat,
    make_label_studio,
    make_labelme,
    make_multi_image_coco,
    make_voc,
    make_yolo,
    write_files,
)

from mmfsod.cli import main
from mmfsod.data.formats import load_dataset
from mmfsod.data.formats.coco import write_coco_json
from mmfsod.data.formats.layout import infer_subset
from mmfsod.data.formats.writers import open_label_writer
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.errors import UserError
from mmfsod.ownership import DRAWING_MARK

NAMES = {"classes.txt": "cat\ndög\n"}
YAML = "names: [cat, dög]\n"
PREDICTIONS = [{"file_name": "a.jpg", "category": "cat", "bbox": [1, 2, 3, 4], "score": 0.5}]


def make_files(format_name, labeled, unlabeled):
    """Return a data set of the image stems `labeled` and `unlabeled`, as its tool writes it."""
    boxes = {f"{stem}.jpg": BOXES for stem in labeled} | {f"{stem}.jpg": [] for stem in unlabeled}
    yolo_files = {f"labels/{stem}.txt": make_yolo() for stem in labeled}
    cvat_images = "".join(
        make_cvat(b, name).split("</version>")[1].split("</ann")[0] for name, b in boxes.items()
    )
    tasks = [make_label_studio(b, name)[0] | ({} if b else {"annotations": []}) for name, b in boxes.items()]
    labels = {
        "yolo": yolo_files | NAMES,
        "yolo-yaml": yolo_files | {"data.yaml": YAML + "train: images\nval: images"},
        "yolo-list": yolo_files | NAMES | {"train.txt": "\n".join(f"images/{name}" for name in boxes)},
        "yolo-label-studio": {f"labels/{name[:-4]}.txt": make_yolo(b) for name, b in boxes.items()}
        | NAMES
        | {"notes.json": {"categories": []}},
        "voc": {f"Annotations/{stem}.xml": make_voc() for stem in labeled},
        "labelme": {f"images/{stem}.json": make_labelme() for stem in labeled},
        "coco": {"labels.json": make_multi_image_coco(boxes)},
        "cvat": {"annotations.xml": f"<annotations>{cvat_images}</annotations>"},
        "label-studio": {"tasks.json": tasks},
    }
    return labels[format_name] | {f"images/{name}": SIZE for name in boxes}


def get_names(labels):
    return sorted(record.path.stem for record in labels.records)


@pytest.mark.parametrize(
    "format_name",
    ["yolo", "yolo-yaml", "yolo-list", "yolo-label-studio", "voc", "labelme", "coco", "cvat", "label-studio"],
)
def test_training_part_with_unlabeled_majority_is_unchanged(tmp_path, format_name):
    expected = load_dataset(write_files(tmp_path, make_files(format_name, "ab", ""))).training_part()
    dataset = load_dataset(write_files(tmp_path, make_files(format_name, "ab", "cdefg")))
    assert get_names(expected) == ["a", "b"]
    assert dataset.training_part() == expected
    assert dataset.training_part(name=next(iter(dataset.subsets))) == expected
    assert (
        [line for line in dataset.problems if "left out" in line and ": 5 (" in line]
        == dataset.problems
        != []
    )


@pytest.mark.parametrize("format_name", ["yolo", "voc", "labelme", "coco"])
def test_training_part_with_45_unlabeled_bccd_images_is_unchanged(real_data, tmp_path, format_name):
    source = load_dataset(real_data / "bccd").training_part()
    labeled, unlabeled = source.records[:5], [record._replace(boxes=()) for record in source.records[5:50]]
    image_directory = tmp_path / ("JPEGImages" if format_name == "voc" else "images")
    image_directory.mkdir()
    if format_name in ("yolo", "voc"):
        with open_label_writer(format_name, tmp_path, source.classes) as writer:
            for record in labeled:
                writer.add(record)
    results = []
    for records in (labeled, labeled + unlabeled):
        for record in records:
            shutil.copyfile(record.path, image_directory / record.name)
            if format_name == "labelme" and record.boxes:
                shapes = make_labelme([box[:5] for box in record.boxes])["shapes"]
                write_files(image_directory, {f"{record.path.stem}.json": {"shapes": shapes}})
        if format_name == "coco":
            write_coco_json(tmp_path / "labels.json", LabelSet(source.classes, records))
        results.append(load_dataset(tmp_path).training_part())
    assert len(results[0].records) == 5
    assert results[1] == results[0]


@pytest.mark.parametrize(
    ("format_name", "training", "evaluation", "assumed_count"),
    [
        ("yolo", "ab", "abc", 1),
        ("voc", "ab", "ab", 0),
        ("labelme", "ab", "ab", 0),
        ("label-studio", "ab", "ab", 0),
        ("coco", "abc", "abc", 1),
        ("cvat", "abc", "abc", 1),
    ],
)
def test_dataset_with_one_unannotated_image_follows_format_convention(
    tmp_path, format_name, training, evaluation, assumed_count
):
    dataset = load_dataset(write_files(tmp_path, make_files(format_name, "ab", "c")))
    assert get_names(dataset.training_part()) == list(training)
    assert get_names(dataset.get_evaluation_subset()) == list(evaluation)
    assert dataset.count_assumed_empty(dataset.get_evaluation_subset().records) == assumed_count


@pytest.mark.parametrize(
    ("format_name", "pattern", "content"),
    [
        ("yolo", "labels/{}.txt", ""),
        ("voc", "Annotations/{}.xml", make_voc([])),
        ("labelme", "images/{}.json", make_labelme([])),
    ],
)
def test_training_part_with_empty_label_files_keeps_negatives(tmp_path, format_name, pattern, content):
    files = make_files(format_name, "a", "bcd") | {pattern.format(stem): content for stem in "bc"}
    dataset = load_dataset(write_files(tmp_path, files))
    assert get_names(dataset.training_part()) == ["a", "b", "c"]
    assert dataset.count_assumed_empty(dataset.training_part().records) == 0


def test_training_part_with_all_shapes_dropped_excludes_image(tmp_path):
    points = {"shapes": [{"label": "cat", "shape_type": "point", "points": [[3, 3]]}]}
    dataset = load_dataset(write_files(tmp_path, make_files("labelme", "ab", "") | {"images/b.json": points}))
    assert get_names(dataset.training_part()) == ["a"]


def test_training_part_with_damaged_unlabeled_image_succeeds(tmp_path):
    dataset = load_dataset(write_files(tmp_path, make_files("yolo-yaml", "a", "b") | {"images/b.jpg": b"x"}))
    assert get_names(dataset.training_part()) == ["a"]


def test_load_dataset_with_orphan_label_counts_it(tmp_path):
    dataset = load_dataset(
        write_files(tmp_path, make_files("yolo-yaml", "ab", "") | {"labels/c.txt": make_yolo()})
    )
    assert get_names(dataset.training_part()) == ["a", "b"]
    assert dataset.problems == [
        f"label files with no image, left out: 1 (first: {tmp_path / 'labels/c.txt'})"
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, "val") for name in ("instances_minival2014", "petsValid", "eval", "dev", "val_small")],
        *[(name, "test") for name in ("image_info_test-dev2017", "testA", "held_out", "holdout")],
        *[(name, "trainval") for name in ("train_val", "trainvalno5k", "instances_trainval35k")],
        ("blood_test_train", "train"),
        *[(name, None) for name in ("valve", "contest", "device", "trains", "default")],
    ],
)
def test_infer_subset_with_name_returns_subset(name, expected):
    assert infer_subset(name) == expected


IMAGES = {f"images/{stem}.jpg": SIZE for stem in "abc"}
ALL = make_multi_image_coco({f"{stem}.jpg": BOXES for stem in "abc"})
FIRST_TWO, LAST = make_multi_image_coco({"a.jpg": BOXES, "b.jpg": BOXES}), make_coco(name="c.jpg")
VOC_FILES = IMAGES | {f"Annotations/{stem}.xml": make_voc() for stem in "abc"}
# In each, a and b train and c is held out.
SPLITS = {
    "minival": IMAGES | {"instances_train2014.json": ALL, "instances_minival2014.json": LAST},
    "unnamed-training-file": IMAGES | {"all.json": ALL, "holdout.json": LAST},
    "all-beside-split": IMAGES | {"all.json": ALL, "train.json": FIRST_TWO, "val.json": LAST},
    "coco-with-list": IMAGES | {"all.json": ALL, "val.txt": "images/c.jpg"},
    "coco-image-directories": {"train/a.jpg": SIZE, "train/b.jpg": SIZE, "val/c.jpg": SIZE}
    | {"all.json": make_multi_image_coco(dict.fromkeys(["train/a.jpg", "train/b.jpg", "val/c.jpg"], BOXES))},
    "only-validation-list": VOC_FILES | {"ImageSets/Main/val.txt": "c"},
    "named-list": VOC_FILES
    | {"ImageSets/Main/fold1_val.txt": "c", "ImageSets/Main/cat_val.txt": "a -1\nc  1"},
    "autosplit": make_files("yolo", "abc", "")
    | {"autosplit_train.txt": "./images/a.jpg\n./images/b.jpg", "autosplit_val.txt": "./images/c.jpg"},
    "named-directories": {
        f"{directory}/{stem}{suffix}": content
        for directory, stem in (("pets_train", "a"), ("pets_train", "b"), ("pets_eval", "c"))
        for suffix, content in ((".jpg", SIZE), (".xml", make_voc()))
    },
    "cvat-subsets": {"images/Train/a.jpg": SIZE, "images/Train/b.jpg": SIZE, "images/Validation/c.jpg": SIZE}
    | {f"{s}.xml": make_cvat(name=f"{s}.jpg", subset="Validation" if s == "c" else "Train") for s in "abc"},
}


@pytest.mark.parametrize("layout", SPLITS)
def test_training_part_with_declared_split_excludes_held_out_images(tmp_path, layout):
    dataset = load_dataset(write_files(tmp_path, SPLITS[layout]))
    assert (get_names(dataset.training_part()), get_names(dataset.get_evaluation_subset())) == (
        ["a", "b"],
        ["c"],
    )
    assert dataset.problems == []


subsets = st.sets(st.sampled_from("abc"), min_size=1, max_size=2)


@given(subsets, subsets)
def test_training_part_with_overlapping_lists_is_disjoint_from_both(tmp_path_factory, val, test):
    lists = {
        f"ImageSets/Main/{n}.txt": "\n".join(s) for n, s in dict(train="abc", val=val, test=test).items()
    }
    dataset = load_dataset(write_files(tmp_path_factory.mktemp("lists"), VOC_FILES | lists))
    if expected := sorted(set("abc") - val - test):
        assert get_names(dataset.training_part()) == expected
    else:
        with pytest.raises(UserError, match="also a validation or test image"):
            dataset.training_part()


def test_training_part_with_copied_validation_image_excludes_copy(tmp_path):
    files = {f"{stem}.jpg": SIZE for stem in ("pool/a", "pool/b", "val/b")}
    dataset = load_dataset(write_files(tmp_path, files | {name[:-3] + "xml": make_voc() for name in files}))
    assert get_names(dataset.training_part()) == ["a"]
    assert dataset.problems == [
        "copies of validation or test images, left out of training: 1 (first: pool/b.jpg)"
    ]


@pytest.mark.parametrize("content", [None, "", "{}", '{"info": {"ye', json.dumps(make_multi_image_coco({}))])
def test_training_part_without_training_labels_raises(tmp_path, content):
    write_files(
        tmp_path, IMAGES | {"coco_val.json": LAST} | ({} if content is None else {"coco_train.json": content})
    )
    with pytest.raises(UserError, match=r"coco_train\.json is not valid|train subset"):
        load_dataset(tmp_path).training_part()


def test_training_part_with_validation_subset_selected_returns_it(tmp_path):
    write_files(tmp_path, IMAGES | {"coco_val.json": LAST})
    assert get_names(load_dataset(tmp_path).training_part(name="val")) == ["c"]
    assert get_names(load_dataset(tmp_path / "coco_val.json").training_part()) == ["c"]


def test_load_dataset_with_outputs_in_training_directory_skips_only_outputs(tmp_path):
    files = {"train/a.jpg": SIZE, "train/a.txt": make_yolo(), "val/b.jpg": SIZE, "val/b.txt": make_yolo()}
    image = write_files(tmp_path, files | NAMES | {"train/predictions.json": PREDICTIONS}) / "train/a.jpg"
    write_files(tmp_path, {"train/a.detections.jpg": image.read_bytes() + DRAWING_MARK})
    with open_label_writer("yolo", tmp_path / "train/yolo", ["cow"]) as writer:
        writer.add(Record("a.jpg", image, *SIZE, (Box("cow", 1, 2, 30, 40),)))
    dataset = load_dataset(tmp_path)
    assert (get_names(dataset.training_part()), dataset.classes, dataset.problems) == (
        ["a"],
        ("cat", "dög"),
        [],
    )
    assert len(dataset.records) == 2


def test_load_dataset_with_only_exported_labels_reads_them(tmp_path):
    image = write_files(tmp_path, {"a.jpg": SIZE, "out/predictions.json": PREDICTIONS}) / "a.jpg"
    with open_label_writer("voc", tmp_path / "out/voc", ["cow"]) as writer:
        writer.add(Record("a.jpg", image, *SIZE, (Box("cow", 1, 2, 30, 40),)))
    assert load_dataset(tmp_path / "out").classes == ("cow",)


def test_inspect_with_split_names_label_files_and_training_count(tmp_path, capsys):
    assert main(["inspect", str(write_files(tmp_path, SPLITS["minival"]))]) == 0
    output = capsys.readouterr().out
    assert f"{tmp_path}: instances_minival2014.json, instances_train2014.json" in output
    assert "Training: 2 images" in output
