"""pdc_vit-s_voc with the authors' offset deviations, in place of measured ones."""

_base_ = "pdc_vit-s_voc.py"
model = dict(
    roi_head=dict(
        sampling=dict(
            std=dict(
                _delete_=True,
                by_split={
                    1: [0.036745, 0.024628, 0.051736, 0.038616],
                    2: [0.034175, 0.024625, 0.048201, 0.037519],
                    3: [0.06091, 0.041583, 0.085972, 0.062982],
                },
            )
        )
    )
)
