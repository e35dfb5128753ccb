# Light heads over a frozen, cached DINOv2, for base training.
# The papers' modules are in place but switched off.
model = dict(
    type="FewShotRCNN",
    frozen=["backbone"],
    backbone=dict(
        type="ViTBackbone",
        arch="vit_small_patch14_dinov2",
        pretrained="timm/vit_small_patch14_dinov2.lvd142m",
    ),
    neck=dict(type="DilatedPyramid", out_channels=128, dilations=[1, 3, 6, 1]),
    rpn_head=dict(
        type="TernaryRPNHead",
        anchor_generator=dict(
            type="AnchorGenerator", scales=[2, 3.5, 6], ratios=[0.5, 1, 2.2], center_offset=0.5
        ),
        loss_bbox=dict(type="L1Loss", loss_weight=2.0),
        potential_thr=None,
        rank_by="sum",
        rank_probabilities=True,
        contrast=None,
    ),
    roi_head=dict(
        type="PDCRoIHead",
        bbox_roi_extractor=dict(
            type="PyramidRoIExtractor", num_levels=1, output_size=5, context=1.3, sampling_ratio=0
        ),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            fc_out_channels=384,
            reg_class_agnostic=True,
            reg_decoded_bbox=True,
            loss_bbox=dict(type="GIoULoss", loss_weight=5.0),
        ),
        scorer=dict(
            type="PrototypeScorer",
            sharpness=10,
            outline_weight=0,
            bank=dict(size=8192, neighbours=100, weight=40),
            matcher=dict(queries=2),
        ),
        sampling=dict(per_box=0, std=[0.1, 0.1, 0.15, 0.15]),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(type="BatchedMaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.3, min_pos_iou=0.1),
            sampler=dict(type="BatchedRandomSampler", num=192, pos_fraction=0.5),
        ),
        rpn_proposal=dict(
            nms_pre=200, max_per_img=100, min_bbox_size=2, nms=dict(iou_threshold=0.7, class_agnostic=True)
        ),
        rcnn=dict(
            assigner=dict(
                type="BatchedMaxIoUAssigner", pos_iou_thr=0.45, neg_iou_thr=0.45, match_low_quality=False
            ),
            sampler=dict(type="BatchedRandomSampler", num=64, pos_fraction=0.4),
        ),
    ),
    test_cfg=dict(
        rpn=dict(
            nms_pre=250, max_per_img=100, min_bbox_size=2, nms=dict(iou_threshold=0.55, class_agnostic=True)
        ),
        rcnn=dict(score_thr=0.01, nms=dict(iou_threshold=0.45), max_per_img=100, refine=0, part_penalty=0.35),
    ),
)
pretraining = "also learns from the base images' unlabelled objects"
test_size = dict(long_side=504, multiple=14)
train_pipeline = [dict(type="ResizeTo", **test_size), dict(type="RandomFlip", prob=0.5)]
optim_wrapper = dict(
    optimizer=dict(
        type="TimmMuon", lr=2e-3, weight_decay=0.05, momentum=0.9, ns_steps=4, fallback_lr_scale=0.5
    ),
    clip_grad=dict(max_norm=5),
)
