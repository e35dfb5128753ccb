"""imTED on ViT-S, for COCO."""

_base_ = "imted_vit-s_voc.py"
base_recipe = "imted_vit-s_coco_base"
data = dict(_delete_=True, benchmark="coco", root="data")
schedule = dict(
    warmup=500,
    steps=dict(_delete_=True, by_shots={10: 2700, 30: 8000}),
    milestones=dict(_delete_=True, by_shots={10: [2025, 2475], 30: [6000, 7330]}),
)
