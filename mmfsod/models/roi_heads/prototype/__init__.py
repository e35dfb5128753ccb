"""Scoring of boxes by class prototypes."""

from mmfsod.models.roi_heads.prototype.matcher import PrototypeMatcher
from mmfsod.models.roi_heads.prototype.object_bank import ObjectBank
from mmfsod.models.roi_heads.prototype.scorer import PrototypeScorer

__all__ = ["ObjectBank", "PrototypeMatcher", "PrototypeScorer"]
