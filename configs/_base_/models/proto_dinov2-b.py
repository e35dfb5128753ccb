# What the proto recipes change for the larger backbone.
model = dict(backbone=dict(arch="vit_base_patch14_dinov2", pretrained="timm/vit_base_patch14_dinov2.lvd142m"))
