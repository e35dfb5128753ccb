"""Base stage of htrpn_r18_voc."""

_base_ = ["htrpn_r101_voc_base.py", "../_base_/backbones/r18.py"]
