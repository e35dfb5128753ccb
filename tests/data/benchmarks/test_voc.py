import pytest

from mmfsod.data.benchmarks import load_benchmark
from mmfsod.data.benchmarks.voc import VOC_CLASSES
from mmfsod.data.statistics import count_boxes
from mmfsod.errors import UserError


def load_voc(root, **options):
    return load_benchmark(dict(benchmark="voc", root=root, years=[2007]) | options)


def list_names(labels):
    return [record.name for record in labels.records]


def write_year(root, year, **subsets):
    """Each of `subsets` maps image ids to class names. A trailing ? marks a difficult object."""
    directory = root / "VOCdevkit" / f"VOC{year}"
    (directory / "Annotations").mkdir(parents=True, exist_ok=True)
    (directory / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
    for subset, images in subsets.items():
        (directory / f"ImageSets/Main/{subset}.txt").write_text("\n".join(images))
        for image_id, labels in images.items():
            objects = "".join(
                f"<object><name>{label.rstrip('?')}</name><difficult>{int('?' in label)}</difficult><bndbox>"
                f"<xmin>{x}</xmin><ymin>1</ymin><xmax>50</xmax><ymax>50</ymax></bndbox></object>"
                for x, label in enumerate(labels, 1)
            )
            size = "<size><width>60</width><height>60</height></size>"
            (directory / f"Annotations/{image_id}.xml").write_text(
                f"<annotation>{size}{objects}</annotation>"
            )


def write_lists(directory, image_id):
    directory.mkdir(parents=True, exist_ok=True)
    for label in VOC_CLASSES:
        line = f"\ufeffD:\\VOC\\JPEGImages\\{image_id}.jpg\r\n\r\n"
        (directory / f"box_1shot_{label}_train.txt").write_bytes(line.encode())


@pytest.fixture
def root(tmp_path):
    trainval = {"1": ["cat", "bird"], "2": ["bird"], "3": ["cat", "cow?"], "4": [], "5": VOC_CLASSES}
    write_year(tmp_path, 2007, trainval=trainval | {"6": VOC_CLASSES}, test={"9": VOC_CLASSES})
    return tmp_path


def test_voc_classes_are_ordered_base_then_novel():
    benchmark = load_voc("nowhere", split=2)
    assert benchmark.classes[:3] == ("bicycle", "bird", "boat")
    assert benchmark.classes[15:] == ("aeroplane", "bottle", "cow", "horse", "sofa")
    assert load_voc("nowhere", split=None).base_classes == VOC_CLASSES


def test_voc_base_training_set_drops_novel_boxes_or_images(root):
    benchmark = load_voc(root)
    base = benchmark.base_training_set()
    assert list_names(base) == ["1.jpg", "3.jpg", "5.jpg", "6.jpg"]
    assert set(count_boxes(base)) == set(base.classes) == set(benchmark.base_classes)
    assert list_names(benchmark.base_training_set(drop_images_with_novel=True)) == ["3.jpg"]


def test_voc_missing_2012_prevents_training_but_not_testing(root):
    benchmark = load_voc(root, years=[2007, 2012])
    assert list_names(benchmark.test_set()) == ["9.jpg"]
    with pytest.raises(UserError, match="--years 2007"):
        benchmark.base_training_set()
    write_year(root, 2012, trainval={"2008_1": ["dog"]})
    assert benchmark.training_set().records[-1].path == root / "VOCdevkit/VOC2012/JPEGImages/2008_1.jpg"


def test_voc_holdout_excludes_every_fifth_image_from_training_and_shots(root):
    benchmark = load_voc(root, holdout=True)
    assert list_names(benchmark.test_set()) == ["1.jpg", "6.jpg"]
    assert list_names(benchmark.training_set()) == ["2.jpg", "3.jpg", "4.jpg", "5.jpg"]
    write_lists(root / "vocsplit", "6")
    with pytest.raises(UserError, match="test images"):
        benchmark.shots(1)


def test_voc_test_image_in_training_or_lists_is_rejected(root):
    write_lists(root / "vocsplit", "9")
    with pytest.raises(UserError, match=r"shot lists include 1 .* 9\.jpg"):
        load_voc(root).shots(1)
    write_year(root, 2007, trainval={"9": ["cat"]})
    with pytest.raises(UserError, match=r"training images include 1 .* 9\.jpg"):
        load_voc(root).base_training_set()


@pytest.mark.parametrize("directory", ["vocsplit", "VOCdevkit/vocsplit", "few_shot_ann/voc/benchmark_1shot"])
@pytest.mark.parametrize("start", ["", "VOCdevkit"])
def test_voc_shots_official_lists_are_read_in_each_layout(root, directory, start):
    write_lists(root / directory, "5")
    assert count_boxes(load_voc(root / start).shots(1)) == dict.fromkeys(VOC_CLASSES, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(splits=1), "no data.splits"),
        (dict(split=4), "no split 4"),
        (dict(years=[2012]), "--years 2007"),
        (dict(benchmark="lvis"), "must be one of"),
        (dict(root="nowhere"), "--data-root"),
        ({}, "No shot list box_1shot_aeroplane_train.txt"),
    ],
)
def test_voc_invalid_option_error_includes_hint(root, options, message):
    with pytest.raises(UserError, match=message):
        load_voc(**dict(root=root) | options).shots(1)


@pytest.mark.parametrize(("k", "images"), [(1, 17), (2, 30), (3, 40), (5, 69), (10, 137)])
def test_voc_shots_official_lists_give_exactly_k_boxes(real_data, k, images):
    shots = load_voc(real_data / "shot-lists", years=[2007, 2012]).shots(k)
    assert count_boxes(shots) == dict.fromkeys(VOC_CLASSES, k)
    assert len(shots.records) == images
    with pytest.raises(UserError, match="--seed"):
        load_voc(real_data / "shot-lists").shots(k)


def test_voc_shots_uneven_lists_are_truncated_and_deficit_is_logged(real_data, caplog):
    root = real_data / "shot-lists"
    box_counts = count_boxes(load_voc(root, years=[2007, 2012]).shots(10, lists=root / "vocsplit/seed3"))
    assert max(box_counts.values()) == 10 > min(box_counts.values())
    assert all((f" {label} has {n}" in caplog.text) == (n < 10) for label, n in box_counts.items())


def test_voc_shots_same_seed_are_equal_across_splits(real_data):
    first, second = (load_voc(real_data / "voc07-mini", split=split).shots(2, seed=7) for split in (1, 3))
    assert first.records == second.records
    assert all(record.path.is_file() for record in first.records)
