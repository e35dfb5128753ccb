"""FSCE at reduced scale."""

_base_ = ["../fsce/fsce_r101_voc.py", "_base_/reduced.py", "_base_/r18.py"]
base_recipe = "tfa_r18_voc07_base"
train_pipeline = _base_.train_pipeline
train_pipeline[1] = _base_._resize
_halve_at = dict(_delete_=True, by_shots={3: [150, 300], 5: [220, 390], 10: [320, 530]})
model = dict(roi_head=dict(contrast=dict(by_shots={3: dict(halve_at=_halve_at)})))
optim_wrapper = dict(optimizer=dict(lr=0.005))
schedule = dict(steps=dict(_delete_=True, by_shots={1: 200, 2: 300, 3: 400, 5: 500, 10: 800}), warmup=50)
