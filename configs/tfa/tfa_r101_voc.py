"""TFA on ResNet-101: only a cosine classifier and the regressor are fine-tuned."""

_base_ = "tfa_r101_voc_base.py"
stage = "finetune"
base_recipe = "tfa_r101_voc_base"
shots = dict(one_box_per_image=True)
model = dict(
    frozen=["backbone", "neck", "rpn_head", "roi_head.bbox_head.shared_fcs"],
    roi_head=dict(bbox_head=dict(cls_predictor_cfg=dict(type="CosineLinear", bias=False))),
)
roi_cache = dict(_delete_=True, max_gb=6)
optim_wrapper = dict(optimizer=dict(lr=dict(_delete_=True, by_split={1: 0.001, 2: 0.005, 3: 0.001})))
schedule = dict(
    warmup=0,
    steps=dict(_delete_=True, by_shots={1: 4000, 2: 8000, 3: 12000, 5: 20000, 10: 40000}),
    milestones=dict(
        _delete_=True,
        by_split={
            1: dict(by_shots={1: [3000], 2: [7000], 3: [11000], 5: [18000], 10: [36000]}),
            2: dict(by_shots={1: [3500], 2: [7000], 3: [10500], 5: [17500], 10: [35000]}),
            3: dict(by_shots={1: [3000], 2: [7000], 3: [11000], 5: [18000], 10: [36000]}),
        },
    ),
)
