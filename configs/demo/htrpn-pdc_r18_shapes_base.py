"""Base stage of htrpn-pdc_r18_shapes."""

_base_ = ["../htrpn/htrpn_r18_voc_base.py", "_base_/shapes.py"]
