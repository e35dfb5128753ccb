_base_ = "../pdc_vit-s_coco.py"
shots = dict(k=30)
