"""Light heads over a frozen DINOv2-S, with prototypes. Needs no GPU."""

_base_ = "proto_dinov2-s_voc_base.py"
stage = "finetune"
base_recipe = "proto_dinov2-s_voc_base"
model = dict(roi_head=dict(sampling=dict(std=None)))
batch = dict(total=2, per_device=2)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=5e-4, weight_decay=0.05, fused=True))
schedule = dict(
    steps=dict(_delete_=True, by_shots={1: 100, 2: 140, 3: 180, 5: 240, 10: 320}), warmup=5, warmup_factor=0.1
)
