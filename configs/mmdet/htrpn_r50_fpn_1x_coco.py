"""HTRPN's modules under MMDetection's runner. Its potential objects need FewShotRCNN's RoI classifier."""

_base_ = ["_base_/faster_rcnn.py", "_base_/coco_1x.py"]
model = dict(
    type="FewShotRCNN",
    rpn_head=dict(
        type="TernaryRPNHead",
        potential_thr=0.75,
        contrast=dict(type="ContrastiveHead", min_iou=0.3, loss_weight=0.5),
    ),
    roi_head=dict(
        type="BatchedRoIHead",
        contrast=dict(type="ContrastiveHead", normalizer="gated", min_iou=0.5, loss_weight=0.5),
    ),
    train_cfg=dict(rpn=dict(sampler=dict(type="HierarchicalSampler"))),
)
