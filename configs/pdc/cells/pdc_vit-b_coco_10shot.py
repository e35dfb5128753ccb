_base_ = "../pdc_vit-b_coco.py"
shots = dict(k=10)
