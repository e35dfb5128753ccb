"""Assigners and samplers."""

from mmfsod.models.task_modules.assigner import BatchedMaxIoUAssigner
from mmfsod.models.task_modules.offsets import OffsetSampler
from mmfsod.models.task_modules.samplers import BatchedRandomSampler, HierarchicalSampler

__all__ = ["BatchedMaxIoUAssigner", "BatchedRandomSampler", "HierarchicalSampler", "OffsetSampler"]
