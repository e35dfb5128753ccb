"""Base stage of pdc_vit-s_coco: the same as imted_vit-s_coco_base."""

_base_ = "../imted/imted_vit-s_coco_base.py"
