"""PDC on imTED ViT-B: fine-tuning also on boxes drawn like the base proposals."""

_base_ = ["../imted/imted_vit-b_voc.py", "../_base_/methods/pdc.py"]
base_recipe = "pdc_vit-b_voc_base"
