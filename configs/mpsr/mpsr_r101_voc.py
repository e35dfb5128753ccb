"""MPSR on ResNet-101: a second branch trains on each object at six scales."""

_base_ = "mpsr_r101_voc_base.py"
stage = "finetune"
base_recipe = "mpsr_r101_voc_base"
inherit = dict(reset=["roi_head.bbox_head.fc_cls"])
model = dict(roi_head=dict(bbox_head=dict(cls_init_std=0.001)))
schedule = dict(steps=2000, milestones=[1300, 1700])
