"""Base stage of htrpn-published_r101_voc."""

_base_ = ["htrpn_r101_voc_base.py", "../_base_/methods/htrpn-published.py"]
