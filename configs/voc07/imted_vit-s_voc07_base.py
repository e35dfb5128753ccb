"""Base stage of imted_vit-s_voc07 and pdc_vit-s_voc07."""

_base_ = ["../imted/imted_vit-s_voc_base.py", "_base_/reduced.py"]
train_pipeline = _base_.train_pipeline
train_pipeline[2] = _base_._resize
model = dict(
    neck=dict(out_channels=96), roi_head=dict(bbox_head=dict(decoder=dict(width=192, depth=2, heads=6)))
)
optim_wrapper = dict(optimizer=dict(lr=3e-4), paramwise_cfg=dict(encoder_decay=0.65))
schedule = dict(steps=2400, warmup=200)
