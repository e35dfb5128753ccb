"""HTRPN with PDC on ResNet-101."""

_base_ = ["../htrpn/htrpn_r101_voc.py", "../_base_/methods/pdc.py"]
base_recipe = "htrpn-pdc_r101_voc_base"
