"""TFA on ResNet-101, for COCO."""

_base_ = "tfa_r101_coco_base.py"
stage = "finetune"
base_recipe = "tfa_r101_coco_base"
shots = dict(one_box_per_image=True)
model = dict(
    frozen=["backbone", "neck", "rpn_head", "roi_head.bbox_head.shared_fcs"],
    roi_head=dict(bbox_head=dict(cls_predictor_cfg=dict(type="CosineLinear", bias=False))),
)
roi_cache = dict(_delete_=True, max_gb=6)
optim_wrapper = dict(optimizer=dict(lr=0.001))
schedule = dict(
    warmup=10,
    steps=dict(_delete_=True, by_shots={10: 160000, 30: 240000}),
    milestones=dict(_delete_=True, by_shots={10: [144000], 30: [216000]}),
)
