_base_ = "convnext-t.py"
model = dict(
    backbone=dict(arch="swin_tiny_patch4_window7_224", pretrained="timm/swin_tiny_patch4_window7_224.ms_in1k")
)
