_base_ = "vit-s.py"
model = dict(
    backbone=dict(
        arch="vit_small_patch14_reg4_dinov2", pretrained="timm/vit_small_patch14_reg4_dinov2.lvd142m"
    )
)
