"""Base stage of mpsr_r101_coco."""

_base_ = "mpsr_r101_voc_base.py"
data = dict(_delete_=True, benchmark="coco", root="data")
schedule = dict(steps=80000, milestones=[56000, 70000])
