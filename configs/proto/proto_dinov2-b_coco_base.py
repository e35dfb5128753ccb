"""Base stage of proto_dinov2-b_coco."""

_base_ = ["proto_dinov2-s_coco_base.py", "../_base_/models/proto_dinov2-b.py"]
