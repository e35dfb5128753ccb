"""HTRPN on ResNet-18: the small example."""

_base_ = ["htrpn_r101_voc.py", "../_base_/backbones/r18.py"]
base_recipe = "htrpn_r18_voc_base"
