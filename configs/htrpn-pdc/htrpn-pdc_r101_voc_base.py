"""Base stage of htrpn-pdc_r101_voc: the same as htrpn_r101_voc_base."""

_base_ = "../htrpn/htrpn_r101_voc_base.py"
