"""Base stage of proto_dinov2-b_voc."""

_base_ = ["proto_dinov2-s_voc_base.py", "../_base_/models/proto_dinov2-b.py"]
feature_cache = dict(max_gb=40)
schedule = dict(steps=4000)
