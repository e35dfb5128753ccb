_base_ = "../pdc_vit-b_voc.py"
data = dict(split=3)
shots = dict(k=3)
