"""Base stage of tfa_r101_coco: a plain Faster R-CNN."""

_base_ = [
    "../_base_/runtime.py",
    "../_base_/data/coco.py",
    "../_base_/models/faster_rcnn.py",
    "../_base_/backbones/r101.py",
]
train_pipeline = [
    dict(type="ResizeTo", long_side=1333, short_side=list(range(640, 801, 32))),
    dict(type="RandomFlip", prob=0.5),
]
schedule = dict(steps=110000, milestones=[85000, 100000], warmup=1000)
