import shutil

import pytest
from PIL import Image

from mmfsod.cli import main
from mmfsod.data.benchmarks import load_benchmark
from mmfsod.data.formats.coco import read_coco_json, write_coco_json
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.data.statistics import count_boxes
from mmfsod.errors import UserError

CLASSES = ("ant", "bee", "fly")


@pytest.fixture
def root(tmp_path):
    """Training and test images have the same names, and different content."""
    for shade, subset in enumerate(["train", "test"]):
        (tmp_path / subset).mkdir()
        records = []
        for index in range(9):
            path = tmp_path / subset / f"{index}.png"
            Image.new("RGB", (20, 20), (shade, index, 0)).save(path)
            records.append(Record(path.name, path, 20, 20, (Box(CLASSES[index % 3], 1, 1, 9, 9),)))
        write_coco_json(tmp_path / subset / "labels.json", LabelSet(CLASSES, records))
    return tmp_path


def load_custom(root, **options):
    spec = dict(
        benchmark="custom", root=root, train="train/labels.json", test="test/labels.json", novel=["ant"]
    )
    return load_benchmark(spec | options)


def run_shots_command(data, output_path, *options):
    return main(["shots", str(data), "--out", str(output_path), *map(str, options)])


def test_custom_benchmark_splits_base_and_novel_classes(root):
    benchmark = load_custom(root, test=root / "test/labels.json")
    assert benchmark.classes == ("bee", "fly", "ant")
    assert count_boxes(benchmark.base_training_set()) == {"bee": 3, "fly": 3}
    assert count_boxes(benchmark.shots(2, seed=0)) == dict.fromkeys(CLASSES, 2)
    assert str(root) not in str(benchmark.protocol)
    assert count_boxes(load_custom(root, base=["fly"], novel="bee").test_set()) == {"fly": 3, "bee": 3}


def test_custom_benchmark_copied_test_image_is_rejected(root):
    shutil.copy(root / "test/4.png", root / "train/4.png")
    with pytest.raises(UserError, match=r"include 1 .* 4\.png"):
        load_custom(root).training_set()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(novel=["wasp"]), "wasp.*ant, bee, fly"),
        (dict(base=["ant"]), "both"),
        (dict(novel=CLASSES), "base class"),
        (dict(metric="f1"), "metric"),
        (dict(test="train/labels.json"), "test images"),
    ],
)
def test_custom_benchmark_invalid_option_error_names_cause(root, options, message):
    with pytest.raises(UserError, match=message):
        load_custom(root, **options).base_training_set()


def test_shots_command_existing_file_is_not_overwritten(root, capsys):
    data, output_path = root / "train/labels.json", root / "shots.json"
    assert run_shots_command(data, output_path, "--shots", 2) == 0
    assert count_boxes(read_coco_json(output_path)) == dict.fromkeys(CLASSES, 2)
    assert run_shots_command(data, output_path, "--shots", 2, "--seed", 0) == 0
    for path in (output_path, data, root / "train/0.png"):
        before = path.read_bytes()
        assert run_shots_command(data, path, "--shots", 1) == 1
        assert "does not hold these shots" in capsys.readouterr().err
        assert path.read_bytes() == before


def test_shots_command_official_lists_need_only_xml(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(real_data / "shot-lists")
    assert run_shots_command("VOCdevkit", tmp_path / "s.json", "--shots", 3, "--lists", "vocsplit") == 0
    assert list(count_boxes(read_coco_json(tmp_path / "s.json")).values()) == [3] * 20


def test_shots_command_devkit_with_other_classes_is_custom_data(real_data, tmp_path):
    annotations = next((real_data / "bccd").rglob("Annotations"))
    (tmp_path / "VOCdevkit").mkdir()
    (tmp_path / "VOCdevkit/VOC2007").symlink_to(annotations.parent)
    assert run_shots_command(tmp_path / "VOCdevkit", tmp_path / "s.json", "--shots", 2) == 0
    assert count_boxes(read_coco_json(tmp_path / "s.json")) == {"RBC": 2, "WBC": 2, "Platelets": 2}
