_base_ = "../htrpn_r101_coco.py"
shots = dict(k=10)
