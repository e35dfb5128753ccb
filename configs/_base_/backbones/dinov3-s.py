_base_ = "vit-s.py"
model = dict(
    backbone=dict(arch="vit_small_patch16_dinov3", pretrained="timm/vit_small_patch16_dinov3.lvd1689m")
)
