"""FSCE on ResNet-101, for COCO: as released, with no contrastive loss."""

_base_ = "fsce_r101_coco_base.py"
stage = "finetune"
base_recipe = "fsce_r101_coco_base"
shots = dict(one_box_per_image=True)
model = dict(
    frozen=["backbone"],
    roi_head=dict(bbox_head=dict(cls_predictor_cfg=dict(type="CosineLinear", bias=False))),
    train_cfg=dict(rpn_proposal=dict(max_per_img=2000), rcnn=dict(sampler=dict(num=256))),
)
optim_wrapper = dict(optimizer=dict(lr=0.001))
schedule = dict(
    warmup=200,
    gamma=0.3,
    steps=dict(_delete_=True, by_shots={10: 30000, 30: 40000}),
    milestones=dict(_delete_=True, by_shots={10: [20000], 30: [30000]}),
)
