"""The supervised contrastive loss, and the one head through which HTRPN, FSCE and PDC all use it."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from mmengine.logging import MessageHub
from mmengine.model import caffe2_xavier_init
from torch import Tensor, nn
from torch.nn import functional as F

from mmfsod.errors import UserError

NORMALIZERS = ("all", "gated")


def supervised_contrastive_loss(
    embeddings: Tensor, labels: Tensor, temperature: float, count_self: bool = False
) -> Tensor:
    """HTRPN Eq. 5 and PDC Eq. 6.

    Args:
        embeddings: (N, D), not yet normalized.
        labels: (N,).
        temperature: The divisor of the cosine similarities.
        count_self: Divide by the label's count, as the released code does, instead of the count minus 1.

    Returns:
        (N,) losses. A row whose label is unique gives 0.
    """
    with torch.autocast(embeddings.device.type, enabled=False):
        unit = F.normalize(embeddings.float(), dim=1)
        diagonal = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
        # Finite, so that a set of one gives no NaN.
        logits = (unit / temperature @ unit.T).masked_fill(diagonal, -1e9)
        positives = (labels[:, None] == labels[None]) & ~diagonal
        return -(logits.log_softmax(1) * positives).sum(1) / (positives.sum(1) + count_self).clamp(min=1)


@MODELS.register_module()
class ContrastiveHead(nn.Module):
    """Projects features and contrasts them. It serves training only, and each stage reinitializes it.

    Args:
        in_channels: The width of the input features.
        dim: The width of the projection.
        temperature: The divisor of the cosine similarities.
        min_iou: The gate φ. Rows below it still act as positives and negatives of the others.
        loss_weight: The factor of the loss.
        halve_at: The optimizer steps at which `loss_weight` is halved, as in FSCE.
        normalizer: "all" is the papers' mean over all rows. "gated" is the released code's mean over the rows
            that pass the gate, for which its gates and weights were chosen.
    """

    def __init__(
        self,
        in_channels: int,
        dim: int = 128,
        temperature: float = 0.2,
        min_iou: float = 0.0,
        loss_weight: float = 1.0,
        halve_at: Sequence[int] = (),
        normalizer: str = "all",
    ) -> None:
        super().__init__()
        if normalizer not in NORMALIZERS:
            raise UserError(f"normalizer is {normalizer!r}; choose one of {', '.join(NORMALIZERS)}.")
        self.temperature, self.min_iou, self.normalizer = temperature, min_iou, normalizer
        self.loss_weight, self.halve_at = loss_weight, halve_at
        self.project = nn.Sequential(
            nn.Linear(in_channels, in_channels), nn.ReLU(), nn.Linear(in_channels, dim)
        )
        for layer in self.project[::2]:
            caffe2_xavier_init(layer)

    def forward(self, features: Tensor, labels: Tensor, iou: Tensor) -> tuple[Tensor, Tensor]:
        """HTRPN Eq. 3 and 4; with `min_iou` 0, PDC Eq. 5.

        Args:
            features: (N, in_channels).
            labels: (N,).
            iou: (N,) IoU of each row's box with the ground truth.

        Returns:
            The weighted loss, and the number of rows that pass the gate.
        """
        is_gated, gate = self.normalizer == "gated", iou >= self.min_iou
        losses = supervised_contrastive_loss(self.project(features), labels, self.temperature, is_gated)
        step = MessageHub.get_current_instance().get_info("iter", 0)
        weight = self.loss_weight * 0.5 ** sum(step >= milestone for milestone in self.halve_at)
        row_count = gate.sum().float()
        divisor = row_count.clamp(min=1) if is_gated else max(len(losses), 1)
        return weight * (losses * gate).sum() / divisor, row_count
