"""Any recipe at a size that trains within a second, from random weights, on generated images."""

import numpy as np
from PIL import Image

from mmfsod.config.schema import RunConfig
from mmfsod.config.values import has_key
from mmfsod.data.records import Box, LabelSet, Record

CLASSES = ("red", "green", "blue")
SIDE = 64
SMALL_TIMM_MODELS = {
    "convnext_tiny": dict(dims=(8, 8, 16, 16), depths=(1, 1, 2, 1)),
    "swin_tiny_patch4_window7_224": dict(embed_dim=8, depths=(2, 1, 1, 1), num_heads=(1, 1, 1, 1)),
}
SMALL = {
    "model.backbone.pretrained": None,
    "model.neck.out_channels": 16,
    "model.train_cfg.rpn.sampler.num": 32,
    "model.train_cfg.rcnn.sampler.num": 16,
    "model.train_cfg.rpn_proposal.max_per_img": 20,
    "model.test_cfg.rpn.max_per_img": 10,
    "model.test_cfg.rcnn.score_thr": 0.0,
    "test_size": dict(long_side=SIDE, multiple=2),
    "batch": dict(total=2, per_device=2, workers=0),
    "schedule.steps": 1,
    "schedule.warmup": 0,
    "offsets": dict(min_iou=0.05, images=2),
    "precision": "float32",
    "feature_cache": None,
}


def shrink_config(cfg):
    """Return a narrower and shallower copy for small images, with every module and loss of the recipe."""
    values = cfg.replace(SMALL).to_dict()
    backbone, head = values["model"]["backbone"], values["model"]["roi_head"]["bbox_head"]
    if backbone["type"] == "ResNetBackbone":
        backbone.update(width=8, depth=min(backbone["depth"], 50))
    elif backbone["type"] == "ViTBackbone":
        backbone.setdefault("overrides", {}).update(embed_dim=32, depth=2, num_heads=2, drop_path_rate=0.0)
    elif backbone["type"] == "TimmBackbone":
        backbone.setdefault("overrides", SMALL_TIMM_MODELS.get(backbone["arch"], {}))
    if head["type"] == "MAEDecoderHead":
        head["decoder"] = dict(width=16, depth=2, heads=2)
    else:
        head["fc_out_channels"] = 32
    if has_key(values, "model.roi_head.sampling.per_box"):
        sampling = values["model"]["roi_head"]["sampling"]
        sampling["per_box"] = min(sampling["per_box"], 4)
    _shrink_pipeline(values["train_pipeline"])
    return RunConfig.from_dict(values)


def _shrink_pipeline(pipeline):
    for transform in pipeline:
        if transform["type"] == "ResizeTo":
            transform.update(long_side=SIDE, short_side=None)
        elif transform["type"] == "ObjectPyramid":
            transform["scales"] = [32, 32, 32, 32, 64, 96][-len(transform.get("scales", range(6))) :]
        _shrink_pipeline(transform.get("transforms", ()))


def write_synthetic_labels(directory, classes=CLASSES):
    """Two noisy images, each with a colored rectangle of every class."""
    records, random = [], np.random.default_rng(0)
    for number in range(2):
        pixels = random.integers(0, 80, (SIDE, SIDE, 3), dtype=np.uint8)
        boxes = []
        for name in classes:
            channel = CLASSES.index(name)
            x, y = 4 + 12 * channel + number, 26 - 10 * channel
            pixels[y : y + 32, x : x + 30, channel] = 255
            boxes.append(Box(name, x, y, x + 30, y + 32))
        Image.fromarray(pixels).save(path := directory / f"{number}-{len(classes)}.png")
        records.append(Record(path.name, path, SIDE, SIDE, tuple(boxes)))
    return LabelSet(tuple(classes), records)
