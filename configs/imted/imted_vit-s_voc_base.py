"""Base stage of imted_vit-s_voc."""

_base_ = [
    "../_base_/runtime.py",
    "../_base_/data/voc.py",
    "../_base_/models/imted.py",
    "../_base_/backbones/vit-s.py",
]
schedule = dict(steps=22000, milestones=[16500, 20200], warmup=500)
