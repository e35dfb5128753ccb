_base_ = "../pdc_vit-s_voc.py"
data = dict(split=2)
shots = dict(k=1)
