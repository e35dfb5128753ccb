"""imTED on ViT-S: MAE's encoder as backbone and its decoder as box head. PDC's baseline."""

_base_ = "imted_vit-s_voc_base.py"
stage = "finetune"
base_recipe = "imted_vit-s_voc_base"
model = dict(frozen=["backbone"], neck=dict(freeze_resampling=True))
optim_wrapper = dict(paramwise_cfg=dict(decoder_decay=0.8))
schedule = dict(
    warmup=100,
    steps=dict(_delete_=True, by_shots={1: 480, 2: 600, 3: 720, 5: 960, 10: 1440}),
    milestones=dict(
        _delete_=True, by_shots={1: [360, 440], 2: [450, 550], 3: [540, 660], 5: [720, 880], 10: [1080, 1320]}
    ),
)
