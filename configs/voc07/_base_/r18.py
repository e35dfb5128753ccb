model = dict(
    backbone=dict(depth=18, pretrained="timm/resnet18.tv_in1k"),
    neck=dict(out_channels=128, start_level=1, num_outs=4),
    roi_head=dict(bbox_head=dict(fc_out_channels=512)),
)
