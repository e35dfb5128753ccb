# A reduced HTRPN on ResNet-18 that learns the generated scenes from random weights, in seconds.
_proposals = dict(nms_pre=60, max_per_img=40, min_bbox_size=2)
data = dict(
    _delete_=True,
    benchmark="custom",
    root="data",
    metric="voc07",
    novel=["star", "cross"],
    train="scenes/train.json",
    test="scenes/test.json",
)
model = dict(
    backbone=dict(pretrained=None, norm="group", width=8),
    neck=dict(out_channels=32, start_level=1, num_outs=3),
    rpn_head=dict(anchor_generator=dict(scales=[3], center_offset=0.5)),
    roi_head=dict(bbox_roi_extractor=dict(output_size=5), bbox_head=dict(fc_out_channels=96)),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.5), sampler=dict(num=48)),
        rpn_proposal=_proposals,
        rcnn=dict(sampler=dict(num=24, pos_fraction=0.5)),
    ),
    test_cfg=dict(rpn=_proposals, rcnn=dict(nms=dict(iou_threshold=0.4))),
)
precision = "float32"
test_size = dict(long_side=96, short_side=96)
train_pipeline = [dict(type="ResizeTo", long_side=96), dict(type="RandomFlip", prob=0.5)]
optim_wrapper = dict(_delete_=True, optimizer=dict(type="AdamW", lr=3e-3, fused=True))
batch = dict(total=4, per_device=4, workers=0)
schedule = dict(steps=700, warmup=20, milestones="cosine")
offsets = dict(images=50)
log_every = 50
