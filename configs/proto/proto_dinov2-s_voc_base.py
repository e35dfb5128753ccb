"""Base stage of proto_dinov2-s_voc."""

_base_ = ["../_base_/runtime.py", "../_base_/data/voc.py", "../_base_/models/proto.py"]
feature_cache = dict(_delete_=True, max_gb=20, mirror=True)
batch = dict(total=4, per_device=4)
schedule = dict(steps=2500, warmup=100, milestones="cosine")
