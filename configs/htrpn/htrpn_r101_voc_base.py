"""Base stage of htrpn_r101_voc."""

_base_ = ["../tfa/tfa_r101_voc_base.py", "../_base_/methods/htrpn.py"]
optim_wrapper = dict(optimizer=dict(lr=0.01))
