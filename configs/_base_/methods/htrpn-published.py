# What HTRPN's released code does differently from its paper: see docs/methods.md.
model = dict(
    rpn_head=dict(potential_on="logit", rank_by="object", contrast=None),
    roi_head=dict(type="SideContrastRoIHead"),
)
