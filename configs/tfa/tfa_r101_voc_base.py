"""Base stage of tfa_r101_voc: a plain Faster R-CNN."""

_base_ = [
    "../_base_/runtime.py",
    "../_base_/data/voc.py",
    "../_base_/models/faster_rcnn.py",
    "../_base_/backbones/r101.py",
]
schedule = dict(steps=18000, milestones=[12000, 16000], warmup=100)
