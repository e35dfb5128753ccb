"""Base stage of proto_dinov2-s_coco. Its features would fill 90 GB, so they are not cached: use a GPU."""

_base_ = ["../_base_/runtime.py", "../_base_/data/coco.py", "../_base_/models/proto.py"]
batch = dict(total=16, per_device=8)
schedule = dict(steps=30000, warmup=500, milestones="cosine")
