_base_ = "../pdc_vit-b_voc.py"
data = dict(split=1)
shots = dict(k=3)
