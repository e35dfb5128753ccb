"""A tiny MMDetection Faster R-CNN, and the configs of configs/mmdet at a size that trains in seconds."""

import tiny
import torch

# isort: split
from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict

from mmfsod.config.recipes import CONFIG_DIRECTORY
from mmfsod.config.values import apply_overrides

OBJECTS = [(0, 4, 4, 22, 20), (2, 30, 10, 60, 44)], [(1, 8, 16, 40, 46)]
SMALL_HEADS = {
    "neck.out_channels": 8,
    "rpn_head.in_channels": 8,
    "rpn_head.feat_channels": 8,
    "train_cfg.rpn_proposal.max_per_img": 20,
    "train_cfg.rcnn.sampler.num": 16,
    "test_cfg.rpn.max_per_img": 10,
    "test_cfg.rcnn.score_thr": 0.0,
}
SMALL_RESNET = SMALL_HEADS | {
    "backbone": dict(type="ResNetBackbone", depth=18, width=8),
    "neck.in_channels": [8, 16, 32, 64],
    "roi_head.bbox_roi_extractor.out_channels": 8,
    "roi_head.bbox_head.in_channels": 8,
    "roi_head.bbox_head.fc_out_channels": 16,
}
SMALL_VIT = SMALL_HEADS | {
    "backbone.pretrained": None,
    "backbone.overrides": dict(embed_dim=16, depth=1, num_heads=2),
    "neck.in_channels": [16],
    "roi_head.bbox_roi_extractor.out_channels": 16,
    "roi_head.bbox_head.in_channels": 16,
    "roi_head.bbox_head.pretrained": None,
    "roi_head.bbox_head.decoder": dict(width=16, depth=1, heads=2),
}


def load_small_config(name="_base_/faster_rcnn", overrides=None):
    """Load a file of configs/mmdet with a narrow model. `overrides` are dotted keys under `model`."""
    cfg = Config.fromfile(CONFIG_DIRECTORY / "mmdet" / f"{name}.py")
    model = apply_overrides(cfg.model.to_dict(), SMALL_VIT if "imted" in name else SMALL_RESNET)
    cfg.model = ConfigDict(apply_overrides(model, overrides or {}))
    return cfg


def build_faster_rcnn(overrides=None, name="_base_/faster_rcnn"):
    torch.manual_seed(0)
    return MODELS.build(load_small_config(name, overrides).model)


def run_model(model, mode="loss", size=(48, 64)):
    """Call the model as MMDetection's runner does, on `OBJECTS`."""
    images, samples = tiny.build_batch(*OBJECTS, size=size)
    return model(
        **model.data_preprocessor(dict(inputs=images, data_samples=samples), mode == "loss"), mode=mode
    )
