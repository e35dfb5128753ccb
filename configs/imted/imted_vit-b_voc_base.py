"""Base stage of imted_vit-b_voc."""

_base_ = ["imted_vit-s_voc_base.py", "../_base_/backbones/vit-b.py"]
