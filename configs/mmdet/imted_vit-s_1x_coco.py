"""imTED's backbone, neck, extractor and box head in MMDetection's FasterRCNN.

DINO's weights have no decoder. For an MAE file, set `pretrained` in both the backbone and the box head.
"""

_base_ = ["_base_/faster_rcnn.py", "_base_/coco_1x.py"]
_weights = "timm/vit_small_patch16_224.dino"
model = dict(
    backbone=dict(
        _delete_=True,
        type="ViTBackbone",
        arch="vit_small_patch16_224",
        pretrained=_weights,
        final_norm=False,
        like_imted=True,
        overrides=dict(drop_path_rate=0.1),
    ),
    neck=dict(_delete_=True, type="SimplePyramid", in_channels=[384], out_channels=256),
    roi_head=dict(
        bbox_roi_extractor=dict(
            _delete_=True, type="BackboneRoIExtractor", out_channels=384, featmap_strides=[16]
        ),
        bbox_head=dict(
            type="MAEDecoderHead",
            in_channels=384,
            pretrained=_weights,
            reg_decoded_bbox=True,
            loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
        ),
    ),
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05))
