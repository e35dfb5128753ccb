"""Caches of the outputs of frozen modules."""

from mmfsod.models.caches.feature_cache import FeatureCache
from mmfsod.models.caches.frozen_features import CachedFeatures
from mmfsod.models.caches.roi_cache import RoICache

__all__ = ["CachedFeatures", "FeatureCache", "RoICache"]
