"""imTED on ViT-B."""

_base_ = ["imted_vit-s_voc.py", "../_base_/backbones/vit-b.py"]
base_recipe = "imted_vit-b_voc_base"
model = dict(neck=dict(freeze_resampling=True))
