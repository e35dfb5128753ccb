"""HTRPN with PDC on imTED ViT-S."""

_base_ = ["../pdc/pdc_vit-s_voc.py", "../_base_/methods/htrpn.py"]
base_recipe = "htrpn-pdc_vit-s_voc_base"
model = dict(rpn_head=dict(rank_by="max"))
batch = dict(per_device=2)
