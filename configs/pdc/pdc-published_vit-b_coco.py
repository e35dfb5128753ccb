"""pdc_vit-b_coco with the authors' offset deviations, in place of measured ones."""

_base_ = "pdc_vit-b_coco.py"
model = dict(roi_head=dict(sampling=dict(std=[0.050455, 0.05086, 0.071394, 0.073416])))
