# The Faster R-CNN of TFA, FSCE and HTRPN. A file of _base_/backbones/ fills in the backbone and neck.
model = dict(
    type="FewShotRCNN",
    frozen=[],
    backbone=None,
    neck=None,
    rpn_head=dict(
        type="BatchedRPNHead",
        anchor_generator=dict(type="AnchorGenerator", scales=[8], ratios=[0.5, 1.0, 2.0]),
        loss_bbox=dict(type="L1Loss"),
    ),
    roi_head=dict(
        type="BatchedRoIHead",
        bbox_roi_extractor=dict(type="PyramidRoIExtractor"),
        bbox_head=dict(type="Shared2FCBBoxHead", loss_bbox=dict(type="L1Loss")),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(type="BatchedMaxIoUAssigner", pos_iou_thr=0.7, neg_iou_thr=0.3),
            sampler=dict(type="BatchedRandomSampler", num=256, pos_fraction=0.5),
        ),
        rpn_proposal=dict(nms_pre=2000, max_per_img=1000, min_bbox_size=0, nms=dict(iou_threshold=0.7)),
        rcnn=dict(
            assigner=dict(
                type="BatchedMaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False
            ),
            sampler=dict(type="BatchedRandomSampler", num=512, pos_fraction=0.25),
        ),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=1000, max_per_img=1000, min_bbox_size=0, nms=dict(iou_threshold=0.7)),
        rcnn=dict(score_thr=0.05, nms=dict(iou_threshold=0.5), max_per_img=100),
    ),
)
test_size = dict(long_side=1333, short_side=800)
train_pipeline = [
    dict(type="ResizeTo", long_side=1333, short_side=list(range(480, 801, 32))),
    dict(type="RandomFlip", prob=0.5),
]
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.02, momentum=0.9, weight_decay=1e-4, fused=True))
