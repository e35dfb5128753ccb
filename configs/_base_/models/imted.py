# imTED: the Faster R-CNN with MAE's decoder as its box head, and DETR's augmentation.
_base_ = "faster_rcnn.py"
model = dict(
    roi_head=dict(
        bbox_roi_extractor=dict(type="BackboneRoIExtractor", modulator=False),
        bbox_head=dict(
            type="MAEDecoderHead", reg_decoded_bbox=True, loss_bbox=dict(type="GIoULoss", loss_weight=10.0)
        ),
    )
)
train_pipeline = [
    dict(type="RandomFlip", prob=0.5),
    dict(
        type="RandomApply",
        prob=0.5,
        transforms=[
            dict(type="ResizeTo", long_side=1333, short_side=[400, 500, 600]),
            dict(
                type="RandomCrop", crop_type="absolute_range", crop_size=(384, 600), allow_negative_crop=True
            ),
        ],
    ),
    dict(type="ResizeTo", long_side=1333, short_side=list(range(480, 801, 32))),
]
