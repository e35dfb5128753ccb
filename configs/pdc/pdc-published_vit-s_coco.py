"""pdc_vit-s_coco with the authors' offset deviations, in place of measured ones."""

_base_ = "pdc_vit-s_coco.py"
model = dict(roi_head=dict(sampling=dict(std=[0.057854, 0.060303, 0.082206, 0.085963])))
