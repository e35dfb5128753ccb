"""Base stage of fsce_r101_coco."""

_base_ = "../tfa/tfa_r101_coco_base.py"
schedule = dict(steps=90000, milestones=[70000, 80000])
