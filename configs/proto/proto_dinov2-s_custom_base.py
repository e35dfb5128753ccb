"""The heads that `mmfsod fit` starts from, trained on all of VOC07's classes by tools/build_heads.py."""

_base_ = "proto_dinov2-s_voc_base.py"
data = dict(years=[2007], split=None)
# With both papers' modules and the outline estimate. The weights in mmfsod/weights have these shapes.
model = dict(
    neck=dict(_delete_=True, type="DilatedPyramid", out_channels=128),
    rpn_head=dict(
        potential_thr=0.75, contrast=dict(_delete_=True, type="ContrastiveHead", min_iou=0.5, loss_weight=0.1)
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(
            _delete_=True, type="PyramidRoIExtractor", num_levels=1, context=1.3, sampling_ratio=0
        ),
        scorer=dict(_delete_=True, type="PrototypeScorer", bank=None),
        sampling=dict(per_box=4),
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(type="HierarchicalSampler", num=64)),
        rpn_proposal=dict(nms_pre=300, max_per_img=150),
    ),
    test_cfg=dict(rpn=dict(nms_pre=400, max_per_img=150, nms=dict(iou_threshold=0.7)), rcnn=dict(refine=1)),
)
pretraining = "heads trained on VOC2007 trainval"
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-3, weight_decay=0.05, fused=True))
schedule = dict(steps=5000)
