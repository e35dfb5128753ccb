"""proto_dinov2-s_voc over the larger DINOv2-B."""

_base_ = ["proto_dinov2-s_voc.py", "../_base_/models/proto_dinov2-b.py"]
base_recipe = "proto_dinov2-b_voc_base"
feature_cache = dict(max_gb=40)
model = dict(
    roi_head=dict(scorer=dict(sharpness=16, bank=dict(neighbours=50, weight=20, rounds=2))),
    test_cfg=dict(mirror=True, rpn=dict(nms_pre=600), rcnn=dict(part_penalty=0.2)),
)
