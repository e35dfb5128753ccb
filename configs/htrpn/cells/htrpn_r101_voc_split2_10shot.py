_base_ = "../htrpn_r101_voc.py"
data = dict(split=2)
shots = dict(k=10)
