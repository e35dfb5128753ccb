"""Base stage of pdc_vit-b_coco: the same as imted_vit-b_coco_base."""

_base_ = "../imted/imted_vit-b_coco_base.py"
