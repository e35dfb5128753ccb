"""The heads of proto_dinov2-s_voc, for COCO."""

_base_ = "proto_dinov2-s_voc.py"
base_recipe = "proto_dinov2-s_coco_base"
data = dict(_delete_=True, benchmark="coco", root="data")
# With 20 novel classes, an image holds more of them.
model = dict(roi_head=dict(scorer=dict(matcher=dict(queries=4))))
schedule = dict(steps=dict(_delete_=True, by_shots={1: 200, 10: 600, 30: 1200}))
