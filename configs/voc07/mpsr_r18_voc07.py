"""MPSR at reduced scale."""

_base_ = ["../mpsr/mpsr_r101_voc.py", "_base_/reduced.py", "_base_/r18.py"]
base_recipe = "mpsr_r18_voc07_base"
train_pipeline = _base_.train_pipeline
train_pipeline[0] = _base_._resize
train_pipeline[2] = dict(type="ObjectPyramid", scales=[32, 64, 128, 192])
model = dict(rpn_levels=[0, 1, 2, 3], roi_levels=[0, 0, 1, 1])
optim_wrapper = dict(optimizer=dict(lr=0.005))
schedule = dict(steps=400, warmup=50)
