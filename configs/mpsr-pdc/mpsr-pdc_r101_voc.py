"""MPSR with PDC on ResNet-101."""

_base_ = ["../mpsr/mpsr_r101_voc.py", "../_base_/methods/pdc.py"]
base_recipe = "mpsr-pdc_r101_voc_base"
