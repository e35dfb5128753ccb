"""Class prototypes in a frozen backbone's features. They are measured, not trained."""

import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmfsod.ops.box_pooling import pool_box_means


class Totals(NamedTuple):
    """Sufficient statistics of a dataset, which can be summed across ranks."""

    images: Tensor
    image_means: Tensor
    class_counts: Tensor
    class_sums: Tensor
    class_products: Tensor  # Empty where classes are inherited, since the whitening then stays.


class ClassPrototypes(nn.Module):
    """Stores each class's mean box feature, and compares features with these prototypes.

    Features are first whitened by the within-class scatter, which reduces the variation in pose, size and
    context between shots.

    Args:
        whitening_power: 1 gives the Mahalanobis distance, and 0 the unwhitened cosine.
        shrinkage: This multiple of the mean variance is added in every direction, which bounds the scaling.
    """

    feature_mean: Tensor
    whitening: Tensor
    class_means: Tensor
    class_counts: Tensor

    def __init__(self, channels: int, num_classes: int, whitening_power: float, shrinkage: float) -> None:
        super().__init__()
        self.whitening_power, self.shrinkage = whitening_power, shrinkage
        self.register_buffer("feature_mean", torch.zeros(channels))
        self.register_buffer("whitening", torch.eye(channels))
        self.register_buffer("class_means", torch.zeros(num_classes, channels))
        self.register_buffer("class_counts", torch.zeros(num_classes))

    def slice_classes(self, class_count: int) -> Self:
        """Return a view of this module that has only its first `class_count` classes, and shares the rest."""
        view = copy.copy(self)
        view._buffers = self._buffers | {
            "class_means": self.class_means[:class_count],
            "class_counts": self.class_counts[:class_count],
        }
        return view

    def directions(self, features: Tensor) -> Tensor:
        """Whiten and normalize (..., D) features, so that their dot products are similarities."""
        return F.normalize(((features - self.feature_mean) @ self.whitening).float(), dim=-1)

    def compute_similarity(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Return the (N, C) similarities of (N, 4) `boxes` on (H, W, D) `features` to the prototypes."""
        means = pool_box_means(features, boxes)
        with torch.autocast(features.device.type, enabled=False):
            return self.directions(means) @ self.directions(self.class_means).T

    def create_totals(self) -> Totals:
        classes, channels = self.class_means.shape
        products = (0 if self.class_counts.any() else classes, channels, channels)
        shapes = (), (channels,), (classes,), (classes, channels), products
        return Totals(*(self.class_means.new_zeros(shape, dtype=torch.float64) for shape in shapes))

    def accumulate_statistics(self, totals: Totals, features: Tensor, boxes: Tensor, labels: Tensor) -> None:
        """Add one image to `totals`: its (H, W, D) features, (N, 4) boxes on that map and (N,) labels."""
        means = pool_box_means(features.float(), boxes).double()
        totals.images.add_(1)
        totals.image_means.add_(features.float().mean((0, 1)))
        for label in labels.unique().tolist():
            class_features = means[labels == label]
            totals.class_counts[label] += len(class_features)
            totals.class_sums[label] += class_features.sum(0)
            if len(totals.class_products):
                totals.class_products[label].addmm_(class_features.T, class_features)

    def update_prototypes(self, totals: Totals) -> None:
        """Add the boxes to their classes' means.

        Where no class is inherited, the feature mean is recomputed and the whitening refined, so that both
        follow a new domain.
        """
        counts = totals.class_counts
        if not self.class_counts.any():
            self.whitening.copy_(self._refine_whitening(totals))
            box_mean = totals.class_sums.sum(0) / counts.sum().clamp(min=1)
            self.feature_mean.copy_((totals.image_means / totals.images + box_mean) / 2)
        sums = self.class_means * self.class_counts[:, None] + totals.class_sums
        self.class_counts += counts
        has_boxes = counts > 0  # The other classes keep their means bit for bit.
        self.class_means[has_boxes] = (sums / self.class_counts[:, None])[has_boxes].float()

    def _refine_whitening(self, totals: Totals) -> Tensor:
        counts, sums = totals.class_counts.clamp(min=1)[:, None, None], totals.class_sums
        scatters = totals.class_products - sums[:, :, None] * sums[:, None] / counts
        # Weight each class by the square root of its size, so that a large class does not dominate.
        scatter, whitening = (scatters / counts.sqrt()).sum(0), self.whitening.double()
        variances, axes = torch.linalg.eigh(whitening.T @ scatter @ whitening)
        variances = variances.clamp(min=1e-6)
        relative = (variances / variances.mean() + self.shrinkage) / (1 + self.shrinkage)
        return whitening @ (axes * relative ** (-self.whitening_power / 2) @ axes.T)
