"""PDC on imTED ViT-B, for COCO."""

_base_ = ["../imted/imted_vit-b_coco.py", "../_base_/methods/pdc.py"]
base_recipe = "pdc_vit-b_coco_base"
