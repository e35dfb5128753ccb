model = dict(
    backbone=dict(
        _delete_=True,
        type="TimmBackbone",
        arch="convnext_tiny",
        pretrained="timm/convnext_tiny.fb_in22k_ft_in1k",
    ),
    neck=dict(_delete_=True, type="FPN", out_channels=256, num_outs=5),
)
optim_wrapper = dict(_delete_=True, optimizer=dict(type="AdamW", lr=1e-4, weight_decay=0.05, fused=True))
