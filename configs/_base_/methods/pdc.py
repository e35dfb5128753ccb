# PDC, for any detector's fine-tuning. With no `std`, it uses the offsets measured on the base model.
model = dict(
    roi_head=dict(
        type="PDCRoIHead",
        sampling=dict(distribution="gaussian", per_box=50, std=None),
        sampled_contrast=dict(type="ContrastiveHead", dim=128, temperature=0.2),
        loss_weight=0.1,
    )
)
