"""TFA's cosine classifier."""

import torch
from mmdet.models.layers import NormedLinear
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F


@MODELS.register_module()
class CosineLinear(NormedLinear):
    """`NormedLinear` whose rows are renormalized in place during training, as in TFA's released code.

    A row's angular learning rate is inversely proportional to its squared norm. Without this, a new class's
    random row would turn about ten times as fast as the released learning rates intend.
    """

    def forward(self, features: Tensor) -> Tensor:
        """Map (R, D) features to (R, C + 1) scaled cosine similarities."""
        if not (self.training and torch.is_grad_enabled()):
            return super().forward(features)
        # Through `.data`, so that a second forward pass before the backward pass leaves the graph valid.
        self.weight.data.copy_(F.normalize(self.weight.data, dim=1))
        return F.linear(self.tempearture * F.normalize(features, dim=1), self.weight, self.bias)
