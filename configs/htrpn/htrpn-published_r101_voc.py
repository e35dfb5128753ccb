"""htrpn_r101_voc as the authors' released code computes it."""

_base_ = ["htrpn_r101_voc.py", "../_base_/methods/htrpn-published.py"]
base_recipe = "htrpn-published_r101_voc_base"
model = dict(rpn_head=dict(topk_rank_by="max"), train_cfg=dict(rpn_proposal=dict(max_per_img=2000)))
