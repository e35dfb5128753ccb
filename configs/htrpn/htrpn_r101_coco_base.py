"""Base stage of htrpn_r101_coco."""

_base_ = ["../fsce/fsce_r101_coco_base.py", "../_base_/methods/htrpn.py"]
