"""Base stage of htrpn-published_r18_voc07."""

_base_ = ["htrpn_r18_voc07_base.py", "../_base_/methods/htrpn-published.py"]
