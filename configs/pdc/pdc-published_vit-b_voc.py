"""pdc_vit-b_voc with the authors' offset deviations, in place of measured ones."""

_base_ = "pdc_vit-b_voc.py"
model = dict(
    roi_head=dict(
        sampling=dict(
            std=dict(
                _delete_=True,
                by_split={
                    1: [0.047011, 0.030668, 0.064949, 0.049197],
                    2: [0.036111, 0.024807, 0.050466, 0.037804],
                    3: [0.043781, 0.028429, 0.06102, 0.045307],
                },
            )
        )
    )
)
