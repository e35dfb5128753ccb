"""Base stage of htrpn-pdc_vit-s_voc."""

_base_ = ["../imted/imted_vit-s_voc_base.py", "../_base_/methods/htrpn.py"]
batch = dict(per_device=2)
