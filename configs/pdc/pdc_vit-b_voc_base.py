"""Base stage of pdc_vit-b_voc: the same as imted_vit-b_voc_base."""

_base_ = "../imted/imted_vit-b_voc_base.py"
