"""proto_dinov2-s_coco over the larger DINOv2-B."""

_base_ = ["proto_dinov2-s_coco.py", "../_base_/models/proto_dinov2-b.py"]
base_recipe = "proto_dinov2-b_coco_base"
