"""Base stage of imted_vit-b_coco."""

_base_ = ["imted_vit-s_coco_base.py", "../_base_/backbones/vit-b.py"]
