"""PDC on imTED ViT-S, for COCO."""

_base_ = ["../imted/imted_vit-s_coco.py", "../_base_/methods/pdc.py"]
base_recipe = "pdc_vit-s_coco_base"
