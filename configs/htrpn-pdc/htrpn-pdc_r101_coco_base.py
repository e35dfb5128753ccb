"""Base stage of htrpn-pdc_r101_coco: the same as htrpn_r101_coco_base."""

_base_ = "../htrpn/htrpn_r101_coco_base.py"
