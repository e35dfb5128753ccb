import json
from collections import Counter

import pytest

from mmfsod.cli import main
from mmfsod.data.benchmarks import load_benchmark
from mmfsod.data.benchmarks.coco import COCO_CLASSES, VOC_SPELLINGS
from mmfsod.data.formats.coco import read_coco_json
from mmfsod.errors import UserError

# Images 1 and 2 hold one box of every class, 3 a crowd and a box of zero height, 4 and 5 a person.
TRAIN, TEST = [1, 2, 3, 4], [5]
TFA = ("cocosplit/datasplit/trainvalno5k.json", "cocosplit/datasplit/5k.json", "cocosplit")
MMFEWSHOT = tuple(
    f"few_shot_ann/coco/{n}" for n in ("annotations/train.json", "annotations/val.json", "benchmark_2shot")
)


def format_2014_name(image_id):
    return f"COCO_val2014_{image_id:012}.jpg"


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_labels(path, image_ids, only_label=None, name=format_2014_name):
    objects = {3: [("kite", 1, 9), ("kite", 0, 0)], 4: [("person", 0, 9)], 5: [("person", 0, 9)]}
    annotations = [
        dict(image_id=i, category_id=2 * COCO_CLASSES.index(label), bbox=[1, 1, 9, height], iscrowd=crowd)
        for i in image_ids
        for label, crowd, height in objects.get(i, [(label, 0, 9) for label in COCO_CLASSES])
        if only_label in (None, label)
    ]
    images = [dict(id=i, file_name=name(i), width=20, height=20) for i in image_ids]
    categories = [dict(id=2 * i, name=label) for i, label in enumerate(COCO_CLASSES)]
    write_file(path, json.dumps(dict(images=images, annotations=annotations, categories=categories)))


def write_layout(root, layout=TFA):
    write_labels(root / layout[0], TRAIN)
    write_labels(root / layout[1], TEST)
    (root / "coco/trainval2014").mkdir(parents=True)


def load_coco(root):
    return load_benchmark(dict(benchmark="coco", root=root))


def count_boxes(labels):
    """Count crowd boxes too, so that one among the shots fails the test."""
    return Counter(box.label for record in labels.records for box in record.boxes)


def test_coco_classes_have_published_category_order(real_data):
    content = json.loads((real_data / "coco-mini/annotations/instances_val2017.json").read_text())
    ids = {category["name"]: category["id"] for category in content["categories"]}
    novel = [1, 2, 3, 4, 5, 6, 7, 9, 16, 17, 18, 19, 20, 21, 44, 62, 63, 64, 67, 72]
    assert [ids[name] for name in load_coco("data").classes] == sorted(set(ids.values()) - set(novel)) + novel


@pytest.mark.parametrize("layout", [TFA, MMFEWSHOT])
@pytest.mark.parametrize("start", ["", "coco"])
def test_coco_shots_json_lists_are_read_in_each_layout(tmp_path, layout, start):
    write_layout(tmp_path, layout)
    for label in COCO_CLASSES:
        images = {"kite": [3, 1, 2], "person": [4, 2, 1]}.get(label, [1, 2])
        write_labels(tmp_path / layout[2] / f"full_box_2shot_{label}_trainval.json", images, only_label=label)
    shots = load_coco(tmp_path / start).shots(2)
    assert count_boxes(shots) == dict.fromkeys(COCO_CLASSES, 2)
    assert [int(record.path.stem[-1]) for record in shots.records] == [1, 2]


def test_coco_shots_text_lists_accept_voc_names_and_report_deficit(tmp_path, caplog):
    write_layout(tmp_path)
    for label in COCO_CLASSES:
        lines = [f"/x/val2014/{format_2014_name(i)}" for i in ([1, 1, 3] if label == "kite" else [1, 2])]
        write_file(tmp_path / f"lists/full_box_2shot_{VOC_SPELLINGS[label]}_trainval.txt", "\n".join(lines))
    output_path = tmp_path / "shots.json"
    assert (
        main(
            [
                "shots",
                str(tmp_path),
                "--lists",
                str(tmp_path / "lists"),
                "--shots",
                "2",
                "--out",
                str(output_path),
            ]
        )
        == 0
    )
    assert count_boxes(read_coco_json(output_path)) == dict.fromkeys(COCO_CLASSES, 2) | {"kite": 1}
    assert "kite has 1" in caplog.text

    write_file(tmp_path / "lists/full_box_2shot_person_trainval.txt", format_2014_name(5))
    with pytest.raises(UserError, match="test images"):
        load_coco(tmp_path).shots(2, lists=tmp_path / "lists")


def test_coco_shots_published_text_lists_cover_all_classes(real_data, tmp_path):
    lists = real_data / "shot-lists/cocosplit"
    ids = {int(line[-16:-4]) for path in lists.glob("*10shot*") for line in path.read_text().split()}
    write_labels(tmp_path / TFA[0], sorted(ids))
    write_labels(tmp_path / TFA[1], TEST)
    shots = load_coco(tmp_path).shots(10, lists=lists)
    assert len(count_boxes(shots)) == 80
    assert len(shots.records) == 402


def test_coco_2014_labels_resolve_images_in_2017_directories(tmp_path):
    write_layout(tmp_path)
    write_file(tmp_path / "coco/train2017/000000000005.jpg")
    assert load_coco(tmp_path).test_set().records[0].path == tmp_path / "coco/train2017/000000000005.jpg"


def test_coco_2017_labels_and_5k_list_give_the_benchmark(tmp_path):
    for subset, ids in {"train": [1, 3, 5], "val": [2, 4]}.items():
        write_labels(
            tmp_path / f"coco/annotations/instances_{subset}2017.json", ids, name="{:012}.jpg".format
        )
    with pytest.raises(UserError, match="not val2017"):
        load_coco(tmp_path).test_set()
    write_file(tmp_path / "coco/5k.txt", f"/x/{format_2014_name(5)}\n")
    benchmark = load_coco(tmp_path)
    assert [int(r.path.stem) for r in benchmark.test_set().records] == TEST
    assert [int(r.path.stem) for r in benchmark.training_set().records] == TRAIN
    assert [int(r.path.stem) for r in benchmark.base_training_set().records] == [1, 2]


def test_coco_test_image_with_2017_name_in_training_is_rejected(tmp_path):
    write_layout(tmp_path)
    write_labels(tmp_path / TFA[0], TRAIN + TEST, name="{:012}.jpg".format)
    with pytest.raises(UserError, match="test images"):
        load_coco(tmp_path).base_training_set()
