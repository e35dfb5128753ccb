"""PDC on imTED ViT-S: fine-tuning also on boxes drawn like the base proposals."""

_base_ = ["../imted/imted_vit-s_voc.py", "../_base_/methods/pdc.py"]
base_recipe = "pdc_vit-s_voc_base"
