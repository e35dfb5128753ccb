"""Base stage of mpsr-pdc_r101_voc: the same as mpsr_r101_voc_base."""

_base_ = "../mpsr/mpsr_r101_voc_base.py"
