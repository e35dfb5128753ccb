"""Detectors."""

from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.models.detectors.mpsr import MultiScaleRCNN

__all__ = ["FewShotRCNN", "MultiScaleRCNN"]
