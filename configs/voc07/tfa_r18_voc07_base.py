"""Base stage of tfa_r18_voc07 and fsce_r18_voc07."""

_base_ = ["../tfa/tfa_r101_voc_base.py", "_base_/reduced.py", "_base_/r18.py"]
train_pipeline = _base_.train_pipeline
train_pipeline[0] = _base_._resize
optim_wrapper = dict(optimizer=dict(lr=0.01))
schedule = dict(steps=3600, warmup=200)
