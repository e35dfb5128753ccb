_base_ = "../pdc_vit-b_voc.py"
data = dict(split=2)
shots = dict(k=10)
