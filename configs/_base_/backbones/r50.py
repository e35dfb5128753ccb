model = dict(
    backbone=dict(_delete_=True, type="ResNetBackbone", depth=50, pretrained="timm/resnet50.tv_in1k"),
    neck=dict(_delete_=True, type="FPN", out_channels=256, num_outs=5),
)
