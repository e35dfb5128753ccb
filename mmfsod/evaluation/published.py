"""Published results of the methods that mmfsod implements.

Source: "Proposal Distribution Calibration for Few-Shot Object Detection", Tables II and III.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

SOURCE = "Tables II and III of the PDC paper"


class Published(NamedTuple):
    """One method's row of a published table."""

    method: str
    values: dict[tuple[int | None, int], float]  # By (split, shots)
    pretraining: str
    caveat: str = ""


RESNET, MAE = "ImageNet ResNet-101", "ImageNet MAE"
MINIVAL = "MPSR's code tests on minival, another test set"


def _make_voc_row(method: str, pretraining: str, *splits: tuple[float, ...]) -> Published:
    values: dict[tuple[int | None, int], float] = {
        (split, shots): value
        for split, row in enumerate(splits, start=1)
        for shots, value in zip((1, 2, 3, 5, 10), row, strict=True)
    }
    return Published(method, values, pretraining)


def _make_coco_row(
    method: str, pretraining: str, ap_k10: float, ap_k30: float, caveat: str = ""
) -> Published:
    return Published(method, {(None, 10): ap_k10, (None, 30): ap_k30}, pretraining, caveat)


# fmt: off
PUBLISHED = {
    ("voc", "nAP50"): [
        _make_voc_row("TFA w/cos", RESNET,
             (39.8, 36.1, 44.7, 55.7, 56.0), (23.5, 26.9, 34.1, 35.1, 39.1), (30.8, 34.8, 42.8, 49.5, 49.8)),
        _make_voc_row("MPSR", RESNET,
             (41.7, 42.5, 51.4, 52.2, 61.8), (24.4, 29.3, 39.2, 39.9, 47.8), (35.6, 41.8, 42.3, 48.0, 49.7)),
        _make_voc_row("MPSR+PDC", RESNET,
             (41.6, 44.2, 50.8, 56.7, 61.5), (31.1, 30.6, 41.1, 43.1, 48.6), (34.6, 43.0, 43.0, 49.5, 52.2)),
        _make_voc_row("FSCE", RESNET,
             (44.2, 43.8, 51.4, 61.9, 63.4), (27.3, 29.5, 43.5, 44.2, 50.2), (37.2, 41.9, 47.5, 54.6, 58.5)),
        _make_voc_row("imTED-S", MAE,
             (43.4, 51.0, 58.1, 67.6, 66.6), (23.2, 26.9, 39.4, 44.2, 52.7), (49.9, 48.8, 56.4, 61.4, 61.1)),
        _make_voc_row("imTED-S+PDC", MAE,
             (50.1, 52.3, 60.2, 70.7, 68.4), (23.3, 28.5, 43.2, 48.4, 54.6), (53.0, 50.8, 57.7, 63.8, 62.9)),
        _make_voc_row("imTED-B", MAE,
             (56.8, 64.8, 69.4, 80.1, 76.8), (37.4, 38.1, 59.1, 57.6, 60.9), (60.9, 59.3, 70.0, 73.9, 75.7)),
        _make_voc_row("imTED-B+PDC", MAE,
             (61.8, 69.1, 70.2, 78.7, 79.6), (42.9, 41.2, 60.0, 56.3, 65.9), (60.3, 63.1, 70.6, 73.3, 76.7)),
    ],
    ("coco", "nAP"): [
        _make_coco_row("TFA w/cos", RESNET, 10.0, 13.7),
        _make_coco_row("MPSR", RESNET, 9.8, 14.1, MINIVAL),
        _make_coco_row("FSCE", RESNET, 11.9, 16.4),
        _make_coco_row("imTED-S", MAE, 15.0, 21.0),
        _make_coco_row("imTED-S+PDC", MAE, 15.7, 22.1),
        _make_coco_row("imTED-B", MAE, 22.5, 30.2),
        _make_coco_row("imTED-B+PDC", MAE, 23.4, 30.8),
    ],
    ("coco", "nAP50"): [
        _make_coco_row("MPSR", RESNET, 17.9, 25.4, MINIVAL),
        _make_coco_row("imTED-S", MAE, 25.7, 34.5),
        _make_coco_row("imTED-S+PDC", MAE, 26.8, 35.8),
        _make_coco_row("imTED-B", MAE, 36.6, 47.4),
        _make_coco_row("imTED-B+PDC", MAE, 38.1, 47.3),
    ],
}
# fmt: on


def diff_published_protocol(protocol: Mapping[str, Any], has_sampled_shots: bool) -> list[str]:
    """Return the settings of the published protocol that `protocol` does not use."""
    differences = []
    if protocol["benchmark"] == "voc":
        if 2012 not in protocol.get("years", ()):
            differences.append("VOC2007 + VOC2012 trainval for training")
        if protocol.get("test") != "VOC2007 test":
            differences.append("VOC2007 test for testing")
    if has_sampled_shots or protocol.get("shots") != "official lists":
        differences.append("the official shot lists")
    return differences
