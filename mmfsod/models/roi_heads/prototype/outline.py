"""Box quality, estimated from how well the box outlines a region of similar features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmfsod.ops.box_pooling import compute_bin_weights, pool_box_means
from mmfsod.ops.boxes import scale_boxes

BINS, CONTEXT, MAP_COUNT = 12, 2, 3


class OutlineHead(nn.Module):
    """Reads similarity maps in and around a box: to its mean, its center and its nearest prototype.

    Its inputs are only cosines, so it cannot learn that a novel class is background.
    """

    def __init__(self, width: int = 256, prototype_noise: float = 0.6) -> None:
        super().__init__()
        self.prototype_noise = prototype_noise
        inputs = MAP_COUNT * BINS**2 + 2 * BINS + 2
        self.layers = nn.Sequential(
            nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, descriptors: Tensor) -> Tensor:
        """Return an (N,) quality logit for each row of `compute_descriptors`."""
        return self.layers(descriptors)[:, 0].float()

    @torch.no_grad()
    def compute_descriptors(self, features: Tensor, boxes: Tensor, prototypes: Tensor) -> Tensor:
        """Describe (N, 4) `boxes` in feature map coordinates, from unit (H, W, D) and (C, D) vectors."""
        if self.training:  # A one-shot prototype is much noisier than those of base training.
            noise = torch.randn_like(prototypes) * (self.prototype_noise / prototypes.shape[1] ** 0.5)
            prototypes = F.normalize(prototypes + noise)
        box_mean, center_mean = (
            F.normalize(pool_box_means(features, region)) for region in (boxes, scale_boxes(boxes, 1 / 3))
        )
        queries = torch.stack([box_mean, center_mean, prototypes[(box_mean @ prototypes.T).argmax(1)]], dim=1)
        height, width = features.shape[:2]
        similarity = (queries @ features.flatten(0, 1).T).float().reshape(-1, MAP_COUNT, height, width)
        rows, columns = compute_bin_weights(scale_boxes(boxes, CONTEXT), BINS, height, width)
        with torch.autocast(features.device.type, enabled=False):
            pooled_columns = similarity.flatten(1, 2) @ columns.transpose(1, 2)
            crops = rows[:, None] @ pooled_columns.reshape(-1, MAP_COUNT, height, BINS)
        margin = BINS // (2 * CONTEXT)
        peak = crops[:, 2:, margin:-margin, margin:-margin].amax((2, 3), keepdim=True).clamp(min=0.05)
        crops = torch.cat([crops[:, :2], crops[:, 2:] / peak], dim=1)
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0.5).log()
        # The constants bring each input near to zero mean and unit range.
        return torch.cat([3 * crops.flatten(1) - 1, rows.sum(2), columns.sum(2), sides - 2], dim=1)
