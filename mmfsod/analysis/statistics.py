"""Statistics for the claims of HTRPN and PDC: MMD, and the precision and recall of potential objects."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist, pdist

MAX_POINT_COUNT = 1500
MIN_SAMPLE_COUNT = 4  # A fraction with a smaller denominator is not plotted.


def subsample(points: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced rows."""
    return points[np.linspace(0, len(points) - 1, min(max_count, len(points))).astype(int)]


def compute_kernel_width(points: np.ndarray) -> float:
    """Return the median pairwise distance of (N, D) `points`, the usual kernel width, or 1 if it is 0."""
    return float(np.median(pdist(subsample(points, MAX_POINT_COUNT)))) or 1.0


def compute_mmd(first: np.ndarray, second: np.ndarray, width: float) -> float:
    """Compute the MMD (PDC Eq. 14) of (N, D) and (M, D) samples, with a Gaussian kernel of this `width`."""

    def mean_kernel(a: np.ndarray, b: np.ndarray) -> float:
        squared = cdist(subsample(a, MAX_POINT_COUNT), subsample(b, MAX_POINT_COUNT), "sqeuclidean")
        return float(np.exp(-squared / (2 * width**2)).mean())

    squared = mean_kernel(first, first) + mean_kernel(second, second) - 2 * mean_kernel(first, second)
    return max(squared, 0) ** 0.5


def estimate_null_mmd(points: np.ndarray, size: int, width: float) -> float:
    """Estimate the MMD under the null hypothesis: between `size` (at most half) of `points` and the rest.

    The subsets are contiguous, because the proposals of one image are not independent.
    """
    size = min(size, len(points) // 2)
    subsets = [slice(start, start + size) for start in range(0, len(points) - size + 1, size)][:4]
    return float(
        np.mean([compute_mmd(np.delete(points, subset, axis=0), points[subset], width) for subset in subsets])
    )


class Negatives(NamedTuple):
    """The negative anchors that a sampler selected in one image."""

    boxes: np.ndarray  # (N, 4), in the pixels of the original image
    levels: np.ndarray  # (N,)
    confidence: np.ndarray  # (N,) the maximum class score, to which `potential_thr` applies
    labels: np.ndarray  # (N,) the class with that score
    overlaps: np.ndarray  # (N, W) IoU with each withheld object


class PotentialMetrics(NamedTuple):
    """Agreement of potential anchors with withheld labels. Precision is NaN below `MIN_SAMPLE_COUNT`."""

    anchor_count: int
    matched_anchors: int
    object_count: int
    matched_objects: int

    @property
    def precision(self) -> float:
        return self.matched_anchors / self.anchor_count if self.anchor_count >= MIN_SAMPLE_COUNT else np.nan

    @property
    def recall(self) -> float:
        return self.matched_objects / self.object_count if self.object_count else np.nan


def match_potential_anchors(images: list[Negatives], threshold: float, min_iou: float) -> PotentialMetrics:
    """Match the anchors with a confidence above `threshold` to withheld objects, at `min_iou` or more."""
    matches = [image.overlaps[image.confidence > threshold] >= min_iou for image in images]
    return PotentialMetrics(
        anchor_count=sum(match.shape[0] for match in matches),
        matched_anchors=sum(int(match.any(axis=1).sum()) for match in matches),
        object_count=sum(match.shape[1] for match in matches),
        matched_objects=sum(int(match.any(axis=0).sum()) for match in matches),
    )
