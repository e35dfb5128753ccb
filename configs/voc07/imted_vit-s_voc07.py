"""imTED at reduced scale."""

_base_ = ["../imted/imted_vit-s_voc.py", "_base_/reduced.py"]
base_recipe = "imted_vit-s_voc07_base"
train_pipeline = _base_.train_pipeline
train_pipeline[2] = _base_._resize
model = dict(
    neck=dict(out_channels=96), roi_head=dict(bbox_head=dict(decoder=dict(width=192, depth=2, heads=6)))
)
optim_wrapper = dict(optimizer=dict(lr=3e-4))
schedule = dict(steps=dict(_delete_=True, by_shots={1: 200, 2: 300, 3: 400, 5: 500, 10: 800}), warmup=50)
