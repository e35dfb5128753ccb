"""Base stage of mpsr_r18_voc07 and mpsr-pdc_r18_voc07."""

_base_ = ["../mpsr/mpsr_r101_voc_base.py", "_base_/reduced.py", "_base_/r18.py"]
train_pipeline = _base_.train_pipeline
train_pipeline[0] = _base_._resize
train_pipeline[2] = dict(type="ObjectPyramid", scales=[32, 64, 128, 192])
model = dict(rpn_levels=[0, 1, 2, 3], roi_levels=[0, 0, 1, 1])
optim_wrapper = dict(optimizer=dict(lr=0.01))
schedule = dict(steps=2400, warmup=200, warmup_factor=0.001)
