_base_ = "../pdc_vit-s_voc.py"
data = dict(split=3)
shots = dict(k=3)
