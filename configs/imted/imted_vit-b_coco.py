"""imTED on ViT-B, for COCO."""

_base_ = ["imted_vit-s_coco.py", "../_base_/backbones/vit-b.py"]
base_recipe = "imted_vit-b_coco_base"
model = dict(neck=dict(freeze_resampling=True))
