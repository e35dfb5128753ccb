"""Base stage of mpsr_r101_voc."""

_base_ = "../tfa/tfa_r101_voc_base.py"
use_difficult = False
drop_images_with_novel = True
model = dict(
    type="MultiScaleRCNN",
    rpn_head=dict(loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9)),
    roi_head=dict(
        bbox_roi_extractor=dict(output_size=8, sampling_ratio=2),
        bbox_head=dict(type="SplitFCBBoxHead", reg_class_agnostic=True, loss_bbox=dict(type="SmoothL1Loss")),
    ),
)
train_pipeline = [
    dict(type="ResizeTo", **_base_.test_size),
    dict(type="RandomFlip", prob=0.5),
    dict(type="ObjectPyramid"),
]
optim_wrapper = dict(
    constructor="LayerDecayConstructor",
    optimizer=dict(lr=0.005),
    paramwise_cfg=dict(bias_lr_mult=2, bias_decay_mult=0),
)
batch = dict(total=4)
schedule = dict(steps=36000, milestones=[24000, 32000], warmup=500, warmup_factor=1 / 3)
