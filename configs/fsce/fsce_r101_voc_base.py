"""Base stage of fsce_r101_voc: the same as tfa_r101_voc_base."""

_base_ = "../tfa/tfa_r101_voc_base.py"
