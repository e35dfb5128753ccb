"""PDC's RoI head in MMDetection's FasterRCNN.

To measure the offsets on a base model, as the paper does, remove `std`, set `load_from`, and add
`custom_hooks = [dict(type="OffsetStatisticsHook")]`.
"""

_base_ = ["_base_/faster_rcnn.py", "_base_/coco_1x.py"]
model = dict(
    roi_head=dict(
        type="PDCRoIHead",
        sampling=dict(per_box=50, std=[0.1, 0.1, 0.15, 0.15]),
        sampled_contrast=dict(type="ContrastiveHead"),
        loss_weight=0.1,
    )
)
