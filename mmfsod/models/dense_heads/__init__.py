"""Region proposal networks."""

from mmfsod.models.dense_heads.batched_rpn_head import BatchedRPNHead
from mmfsod.models.dense_heads.ternary_rpn_head import TernaryRPNHead

__all__ = ["BatchedRPNHead", "TernaryRPNHead"]
