# HTRPN's modules, for any detector: the ternary RPN, hierarchical sampling and both contrastive heads.
model = dict(
    rpn_head=dict(
        type="TernaryRPNHead",
        potential_thr=0.75,
        rank_by="object",
        # The paper's Eq. 2 to 5. It gives no gate; this one admits every anchor that is not a negative.
        contrast=dict(type="ContrastiveHead", normalizer="all", min_iou=0.3, loss_weight=0.5),
    ),
    # FSCE's loss, with the released normalizer, gate and weight.
    roi_head=dict(contrast=dict(type="ContrastiveHead", normalizer="gated", min_iou=0.5, loss_weight=0.5)),
    train_cfg=dict(rpn=dict(sampler=dict(type="HierarchicalSampler"))),
)
batch = dict(per_device=4)
