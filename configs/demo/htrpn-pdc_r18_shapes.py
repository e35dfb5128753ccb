"""What `mmfsod demo` runs: HTRPN and PDC on a tiny ResNet, over the scenes that it generates."""

_base_ = ["../htrpn/htrpn_r18_voc.py", "../_base_/methods/pdc.py", "_base_/shapes.py"]
base_recipe = "htrpn-pdc_r18_shapes_base"
shots = dict(k=10, seed=0, one_box_per_image=False)
model = dict(roi_head=dict(sampling=dict(per_box=8)))
optim_wrapper = dict(optimizer=dict(lr=1.5e-3))
schedule = dict(steps=300)
