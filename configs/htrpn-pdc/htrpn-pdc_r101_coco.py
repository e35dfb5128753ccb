"""HTRPN with PDC on ResNet-101, for COCO."""

_base_ = ["../htrpn/htrpn_r101_coco.py", "../_base_/methods/pdc.py"]
base_recipe = "htrpn-pdc_r101_coco_base"
