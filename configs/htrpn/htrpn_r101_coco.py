"""HTRPN on ResNet-101, for COCO."""

_base_ = "htrpn_r101_coco_base.py"
stage = "finetune"
base_recipe = "htrpn_r101_coco_base"
shots = dict(one_box_per_image=True)
model = dict(
    frozen=["backbone"],
    rpn_head=dict(rank_by="max"),
    roi_head=dict(
        bbox_head=dict(cls_predictor_cfg=dict(type="CosineLinear", bias=False)),
        contrast=dict(temperature=0.1, loss_weight=1.0),
    ),
    train_cfg=dict(rcnn=dict(sampler=dict(num=256))),
)
optim_wrapper = dict(optimizer=dict(lr=0.001))
schedule = dict(
    warmup=200,
    gamma=0.3,
    steps=dict(_delete_=True, by_shots={10: 30000, 30: 40000}),
    milestones=dict(_delete_=True, by_shots={10: [20000], 30: [30000]}),
)
