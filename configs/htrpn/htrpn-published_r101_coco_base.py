"""Base stage of htrpn-published_r101_coco."""

_base_ = ["htrpn_r101_coco_base.py", "../_base_/methods/htrpn-published.py"]
