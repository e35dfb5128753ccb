"""What `mmfsod fit` runs: the shipped heads over DINOv2-S, fine-tuned on your own boxes."""

_base_ = "proto_dinov2-s_custom_base.py"
stage = "finetune"
data = dict(_delete_=True)
base_recipe = "proto_dinov2-s_custom_base"
inherit = dict(classes=False)
_scorer = dict(
    whitening_power=1,
    shrinkage=1,
    classifier_weight=1,
    outline_weight=0.5,
    unlabelled_likeness=0.25,
)
# Users' scenes are more crowded than VOC's, so each stage keeps more boxes.
model = dict(
    map_augment=dict(zoom=1.35, window=36),
    roi_head=dict(
        sampling=dict(std=None),
        sampled_contrast=dict(type="ContrastiveHead"),
        loss_weight=0.5,
        scorer=_scorer,
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=128, per_object=True)),
        rpn_proposal=dict(nms_pre=600, max_per_img=300),
        rcnn=dict(sampler=dict(num=128, per_object=True)),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=1200, max_per_img=300, nms=dict(iou_threshold=0.65)),
        rcnn=dict(refine=0, part_penalty=0.15),
    ),
)
batch = dict(total=2, per_device=2)
optim_wrapper = dict(optimizer=dict(lr=4e-4))
schedule = dict(steps=240, warmup=5, warmup_factor=0.1)
checkpoint_every = 100
score_thr = 0.3
