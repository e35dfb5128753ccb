"""Base stage of imted_vit-s_coco."""

_base_ = "imted_vit-s_voc_base.py"
data = dict(_delete_=True, benchmark="coco", root="data")
schedule = dict(steps=148000, milestones=[111000, 135700])
