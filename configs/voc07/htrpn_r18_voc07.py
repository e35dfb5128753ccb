"""HTRPN at reduced scale."""

_base_ = ["../htrpn/htrpn_r101_voc.py", "_base_/reduced.py", "_base_/r18.py"]
base_recipe = "htrpn_r18_voc07_base"
train_pipeline = _base_.train_pipeline
train_pipeline[1] = _base_._resize
optim_wrapper = dict(optimizer=dict(lr=0.005))
schedule = dict(steps=dict(_delete_=True, by_shots={1: 200, 2: 300, 3: 400, 5: 500, 10: 800}), warmup=50)
