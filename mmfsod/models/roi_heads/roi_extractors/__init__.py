"""RoI feature extractors."""

from mmfsod.models.roi_heads.roi_extractors.backbone import BackboneRoIExtractor
from mmfsod.models.roi_heads.roi_extractors.pyramid import PyramidRoIExtractor

__all__ = ["BackboneRoIExtractor", "PyramidRoIExtractor"]
