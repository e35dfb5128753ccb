"""RoI heads and their modules."""

# ruff: noqa: F403
from mmfsod.models.roi_heads import bbox_heads, prototype, roi_extractors
from mmfsod.models.roi_heads.batched import BatchedRoIHead
from mmfsod.models.roi_heads.bbox_heads import *
from mmfsod.models.roi_heads.pdc import PDCRoIHead
from mmfsod.models.roi_heads.prototype import *
from mmfsod.models.roi_heads.roi_extractors import *
from mmfsod.models.roi_heads.side_contrast import SideContrastRoIHead

__all__ = ["BatchedRoIHead", "PDCRoIHead", "SideContrastRoIHead"]
__all__ += [*bbox_heads.__all__, *prototype.__all__, *roi_extractors.__all__]
