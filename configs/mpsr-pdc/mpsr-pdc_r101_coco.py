"""MPSR with PDC on ResNet-101, for COCO."""

_base_ = ["../mpsr/mpsr_r101_coco.py", "../_base_/methods/pdc.py"]
base_recipe = "mpsr-pdc_r101_coco_base"
