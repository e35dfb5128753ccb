"""Base stage of mpsr-pdc_r101_coco: the same as mpsr_r101_coco_base."""

_base_ = "../mpsr/mpsr_r101_coco_base.py"
