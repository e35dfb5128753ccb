"""MPSR on ResNet-101, for COCO."""

_base_ = "mpsr_r101_voc.py"
base_recipe = "mpsr_r101_coco_base"
data = dict(_delete_=True, benchmark="coco", root="data")
schedule = dict(
    steps=dict(_delete_=True, by_shots={10: 4000, 30: 8000}),
    milestones=dict(_delete_=True, by_shots={10: [2800, 3500], 30: [5600, 7000]}),
)
