model = dict(
    backbone=dict(
        _delete_=True,
        type="ViTBackbone",
        arch="vit_small_patch16_224",
        pretrained="timm/vit_small_patch16_224.dino",
        final_norm=False,
        like_imted=True,
        overrides=dict(drop_path_rate=0.1),
    ),
    neck=dict(_delete_=True, type="SimplePyramid", out_channels=256),
)
optim_wrapper = dict(
    constructor="LayerDecayConstructor",
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(
        encoder_decay=0.75,
        flat_decay_mult=0,
        custom_keys=dict(cls_token=dict(decay_mult=0), pos_embed=dict(decay_mult=0)),
    ),
)
