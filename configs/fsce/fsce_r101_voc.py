"""FSCE on ResNet-101: contrastive RoI features, from 3 shots up."""

_base_ = "fsce_r101_voc_base.py"
stage = "finetune"
base_recipe = "fsce_r101_voc_base"
shots = dict(one_box_per_image=True)
model = dict(
    frozen=dict(
        _delete_=True,
        by_shots={2: ["backbone", "neck", "rpn_head", "roi_head.bbox_head.shared_fcs.0"], 3: ["backbone"]},
    ),
    roi_head=dict(
        bbox_head=dict(cls_predictor_cfg=dict(type="CosineLinear", bias=False)),
        contrast=dict(
            by_shots={
                2: None,
                3: dict(
                    type="ContrastiveHead",
                    normalizer="gated",
                    loss_weight=dict(
                        by_split={
                            1: dict(by_shots={3: 0.2, 5: 0.5}),
                            2: dict(by_shots={3: 0.3, 5: 0.5}),
                            3: dict(by_shots={3: 0.3, 5: 0.5}),
                        }
                    ),
                    min_iou=dict(
                        by_split={
                            1: dict(by_shots={3: 0.6, 5: 0.7, 10: 0.8}),
                            2: dict(by_shots={3: 0.5}),
                            3: dict(by_shots={3: 0.6}),
                        }
                    ),
                    halve_at=dict(
                        by_split={
                            1: dict(by_shots={3: [3000, 6000], 5: [4000, 7000], 10: [6000, 10000]}),
                            2: dict(by_shots={5: [4000, 7000], 10: [4000, 8000]}),
                            3: dict(by_shots={5: [4000, 7000], 10: [6000, 10000]}),
                        }
                    ),
                ),
            }
        ),
    ),
    train_cfg=dict(
        rpn_proposal=dict(max_per_img=2000),
        rcnn=dict(
            assigner=dict(
                pos_iou_thr=dict(
                    _delete_=True,
                    by_split={1: dict(by_shots={3: 0.4, 5: 0.5}), 2: dict(by_shots={3: 0.4, 5: 0.5}), 3: 0.5},
                ),
                neg_iou_thr=dict(
                    _delete_=True,
                    by_split={1: dict(by_shots={3: 0.4, 5: 0.5}), 2: dict(by_shots={3: 0.4, 5: 0.5}), 3: 0.5},
                ),
            ),
            sampler=dict(num=256),
        ),
    ),
)
train_pipeline = [
    dict(type="RandomCrop", crop_type="relative_range", crop_size=(0.9, 0.9), allow_negative_crop=True),
    *_base_.train_pipeline,
]
optim_wrapper = dict(optimizer=dict(lr=0.001))
schedule = dict(
    warmup=dict(
        _delete_=True,
        by_split={
            1: dict(by_shots={2: 20, 3: 200}),
            2: dict(by_shots={2: 20, 3: 200, 5: 100, 6: 200}),
            3: dict(by_shots={2: 20, 3: 200}),
        },
    ),
    gamma=dict(
        _delete_=True,
        by_split={
            1: dict(by_shots={2: 0.1, 3: 0.5}),
            2: dict(by_shots={2: 0.1, 3: 0.5}),
            3: dict(by_shots={2: 0.1, 3: 0.5, 5: 0.3, 6: 0.5}),
        },
    ),
    steps=dict(
        _delete_=True,
        by_split={
            1: dict(by_shots={1: 6000, 2: 7000, 3: 8000, 5: 9000, 10: 15000}),
            2: dict(by_shots={1: 3000, 2: 5000, 3: 9000, 5: 9000, 10: 12000}),
            3: dict(by_shots={1: 8000, 2: 8000, 3: 10000, 5: 12000, 10: 15000}),
        },
    ),
    milestones=dict(
        _delete_=True,
        by_split={
            1: dict(by_shots={1: [3500], 2: [5000], 3: [4000, 6000], 5: [5000, 7000], 10: [8000, 13000]}),
            2: dict(by_shots={1: [2000], 2: [3000], 3: [5000, 7000], 5: [5000, 7000], 10: [7000, 9000]}),
            3: dict(by_shots={1: [6000], 2: [6000], 3: [6000, 8000], 5: [8000, 10000], 10: [8000, 13000]}),
        },
    ),
)
