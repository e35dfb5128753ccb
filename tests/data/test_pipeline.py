"""Each registered transform changes the training example, or is rejected by name."""

import importlib.util
import pickle

import numpy as np
import pytest
import tiny
import torch
from mmdet.registry import TRANSFORMS
from PIL import Image

from mmfsod.data.formats import load_dataset
from mmfsod.data.pipeline import UNSUPPORTED_TYPES
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.data.training_set import SampleIndex, TrainingSet
from mmfsod.errors import UserError

TRANSFORMS.import_from_location()
STOCK_TYPES = sorted(
    name
    for name, cls in (TRANSFORMS.parent.module_dict | TRANSFORMS.module_dict).items()
    if cls.__module__.startswith(("mmdet.", "mmcv."))
)
UNSUPPORTED = {name for names in UNSUPPORTED_TYPES.values() for name in names}
OPTIONAL_PACKAGES = {"Albu": "albumentations", "Corrupt": "imagecorruptions"}
FLIP = dict(type="RandomFlip", prob=1.0)
ARGUMENTS = dict(
    Albu=dict(transforms=[dict(type="InvertImg", p=1)]),
    CachedMixUp=dict(img_scale=(60, 48)),
    CachedMosaic=dict(img_scale=(60, 48)),
    CenterCrop=dict(crop_size=(40, 40)),
    Compose=dict(transforms=[FLIP]),
    CopyPaste=dict(paste_by_box=True),
    Corrupt=dict(corruption="contrast"),
    CutOut=dict(n_holes=2, cutout_shape=(8, 8)),
    FilterAnnotations=dict(min_gt_bbox_wh=(16, 16)),
    FixScaleResize=dict(scale=(120, 96), keep_ratio=True),
    FixShapeResize=dict(width=80, height=64),
    KeyMapper=dict(transforms=[FLIP], mapping=dict(img="img", gt_bboxes="gt_bboxes"), auto_remap=True),
    MixUp=dict(img_scale=(60, 48)),
    Mosaic=dict(img_scale=(60, 48)),
    Pad=dict(size_divisor=32),
    RandomApply=dict(transforms=[FLIP]),
    RandomCenterCropPad=dict(crop_size=(48, 48), mean=[0] * 3, std=[1] * 3, to_rgb=True, test_pad_mode=None),
    RandomChoice=dict(transforms=[[FLIP], [dict(type="Mosaic", img_scale=(60, 48))]]),
    RandomChoiceResize=dict(scales=[(120, 96), (90, 72)]),
    RandomCrop=dict(crop_size=(32, 32)),
    RandomErasing=dict(n_patches=2, ratio=0.2),
    RandomFlip=dict(prob=0.5),
    RandomFlip_GLIP=dict(prob=0.5),
    RandomGrayscale=dict(prob=0.5),
    RandomOrder=dict(transforms=[FLIP, dict(type="Invert")]),
    RandomResize=dict(scale=(120, 96), ratio_range=(0.8, 1.2)),
    RandomShift=dict(max_shift_px=4),
    Resize=dict(scale=(160, 128)),
    ResizeShortestEdge=dict(scale=96),
    TransformBroadcaster=dict(transforms=[dict(type="Invert")], mapping=dict(img=["img"]), auto_remap=True),
)
# After these, a box need not cover its rectangle's color.
RECOLORING = {
    "AutoAugment", "AutoContrast", "Brightness", "CachedMixUp", "Color", "Contrast", "Equalize", "Invert",
    "MixUp", "PhotoMetricDistortion", "RandAugment", "RandomGrayscale", "RandomOrder", "Solarize", "Albu",
    "SolarizeAdd", "TransformBroadcaster", "Corrupt", "CopyPaste",
}  # fmt: skip
INDICES = [SampleIndex(record, seed) for seed, record in enumerate([*range(9), 0, 1, 2])]


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    directory = tiny.write_project(tmp_path_factory.mktemp("pipeline"))
    return load_dataset(directory / "data" / "train.json").training_part()


def is_same_example(first, second):
    boxes = [example.sample.gt_instances.bboxes for example in (first, second)]
    return torch.equal(first.image.float(), second.image.float()) and torch.equal(*boxes)


@pytest.mark.parametrize("name", sorted(set(STOCK_TYPES) - UNSUPPORTED))
def test_pipeline_supported_transform_changes_example_reproducibly(name, labels):
    pipeline = [dict(type=name, **ARGUMENTS.get(name, {}))]
    if name in OPTIONAL_PACKAGES and not importlib.util.find_spec(OPTIONAL_PACKAGES[name]):
        with pytest.raises(UserError, match=f"{name}.*{OPTIONAL_PACKAGES[name]} is not installed"):
            TrainingSet(labels, pipeline)[INDICES[0]]
        return
    dataset, baseline = TrainingSet(labels, pipeline), TrainingSet(labels, [])
    examples = [dataset[index] for index in INDICES]
    assert not all(map(is_same_example, examples, (baseline[index] for index in INDICES), strict=True))
    # A loader process gets a pickled copy, and a resumed run has another history.
    copied = pickle.loads(pickle.dumps(dataset))
    assert all(
        map(is_same_example, reversed(examples), (copied[index] for index in reversed(INDICES)), strict=True)
    )
    matches = []
    for image, sample in examples:
        assert image.shape == (3, *sample.img_shape) and image.dtype in (torch.uint8, torch.float32)
        for box, label in zip(sample.gt_instances.bboxes, sample.gt_instances.labels, strict=True):
            x1, y1, x2, y2 = box.clamp(min=0).round().int().tolist()
            matches.append(image[:, y1:y2, x1:x2].float().mean((1, 2)).argmax() == label)
    if name not in RECOLORING:  # The labels are red, green and blue.
        assert sum(matches) >= 0.9 * len(matches)


@pytest.mark.parametrize("name", sorted(UNSUPPORTED))
def test_pipeline_unsupported_transform_error_names_it(name, labels):
    assert name in STOCK_TYPES
    for cfg in (dict(type=name), dict(type="RandomApply", transforms=[dict(type=name)])):
        with pytest.raises(UserError, match=f"^{name} .{{10,}}Remove it"):
            TrainingSet(labels, [cfg])


@pytest.mark.parametrize("name", ["Color", "Contrast", "PhotoMetricDistortion", "YOLOXHSVRandomAug"])
def test_pipeline_color_transform_equals_mmdetection_on_bgr(name, labels):
    dataset = TrainingSet(labels, [dict(type=name)])
    for index in INDICES[:4]:
        bgr = np.asarray(Image.open(labels.records[index.record].path))[..., ::-1].copy()
        np.random.seed(index.seed)
        expected = TRANSFORMS.build(dict(type=name))({"img": bgr})["img"][..., ::-1]
        assert np.array_equal(dataset[index].image.permute(1, 2, 0), expected)


@pytest.mark.parametrize("name", ["Mosaic", "CachedMosaic", "MixUp", "CachedMixUp"])
def test_pipeline_mixing_transform_adds_boxes_of_other_images(name, labels):
    dataset = TrainingSet(labels, [FLIP, dict(type=name, **ARGUMENTS[name])])
    assert np.mean([len(dataset[index].sample.gt_instances) for index in INDICES]) > 3


def test_pipeline_dropped_image_is_replaced(labels):
    small = Record("small", labels.records[0].path, 60, 48, (Box("red", 0, 0, 2, 2),))
    pipeline = [dict(type="FilterAnnotations", min_gt_bbox_wh=(4, 4))]
    dataset = TrainingSet(LabelSet(labels.classes, [small, labels.records[1]]), pipeline)
    assert is_same_example(dataset[SampleIndex(0, 0)], dataset[SampleIndex(1, 0)])
    with pytest.raises(UserError, match=r"FilterAnnotations\) dropped 100 images"):
        TrainingSet(LabelSet(labels.classes, [small]), pipeline)[SampleIndex(0, 0)]


@pytest.mark.parametrize(
    ("cfg", "cause"),
    [
        (dict(type="CopyPaste"), "needs masks"),
        (dict(type="CutOut", n_holes=1), r"train_pipeline.0 \(CutOut\) cannot be built: .*cutout_shape"),
        (dict(type="Mosaic", img_scale=[60, 48]), r"AssertionError: assert isinstance\(img_scale, tuple\)"),
        (dict(type="FilterAnnotations", by_mask=True), "failed: .*gt_masks"),
    ],
)
def test_pipeline_invalid_arguments_error_gives_cause(cfg, cause, labels):
    with pytest.raises(UserError, match=cause):
        TrainingSet(labels, [cfg])[INDICES[0]]
