_base_ = "vit-s.py"
model = dict(
    backbone=dict(
        arch="vit_base_patch16_224",
        pretrained="facebook/vit-mae-base",
        overrides=dict(drop_path_rate=0.2),
    )
)
