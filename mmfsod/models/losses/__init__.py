"""Loss functions and contrastive heads."""

from mmfsod.models.losses.contrastive import ContrastiveHead

__all__ = ["ContrastiveHead"]
