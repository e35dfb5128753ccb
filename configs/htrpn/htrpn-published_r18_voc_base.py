"""Base stage of htrpn-published_r18_voc."""

_base_ = ["htrpn_r18_voc_base.py", "../_base_/methods/htrpn-published.py"]
