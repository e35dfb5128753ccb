"""Base stage of pdc_vit-s_voc: the same as imted_vit-s_voc_base."""

_base_ = "../imted/imted_vit-s_voc_base.py"
