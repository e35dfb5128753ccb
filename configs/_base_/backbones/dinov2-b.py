_base_ = "vit-s.py"
model = dict(
    backbone=dict(
        arch="vit_base_patch14_dinov2",
        pretrained="timm/vit_base_patch14_dinov2.lvd142m",
        overrides=dict(drop_path_rate=0.2),
    )
)
