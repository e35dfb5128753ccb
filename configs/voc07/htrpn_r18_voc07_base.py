"""Base stage of htrpn_r18_voc07 and htrpn-pdc_r18_voc07."""

_base_ = ["../htrpn/htrpn_r101_voc_base.py", "_base_/reduced.py", "_base_/r18.py"]
train_pipeline = _base_.train_pipeline
train_pipeline[0] = _base_._resize
schedule = dict(steps=3600, warmup=200)
