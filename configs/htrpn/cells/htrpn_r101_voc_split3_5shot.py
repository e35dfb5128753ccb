_base_ = "../htrpn_r101_voc.py"
data = dict(split=3)
shots = dict(k=5)
