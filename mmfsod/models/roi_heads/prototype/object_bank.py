"""HTRPN's premise, used for classification: the base images contain many unlabeled novel objects."""

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from mmfsod.models.roi_heads.prototype.prototypes import ClassPrototypes
from mmfsod.ops.boxes import box_area, intersection, iou

# A box belongs to a ground-truth object at this IoU, or with this fraction of its area inside the object.
MIN_GT_IOU, MIN_GT_CONTAINMENT = 0.4, 0.8
MAX_PER_IMAGE, NMS_IOU = 3, 0.3


def select_unlabeled_objects(boxes: Tensor, quality: Tensor, gt_boxes: Tensor) -> Tensor:
    """Return the indices of the top (N, 4) `boxes` by (N,) `quality` that match none of (G, 4) `gt_boxes`."""
    overlaps = iou(boxes[:, None], gt_boxes) >= MIN_GT_IOU
    contained = intersection(boxes[:, None], gt_boxes) >= MIN_GT_CONTAINMENT * box_area(boxes)[:, None]
    unlabeled = torch.where(~(overlaps | contained).any(1))[0]
    return unlabeled[nms(boxes[unlabeled], quality[unlabeled], NMS_IOU)[:MAX_PER_IMAGE]]


class ObjectBank(nn.Module):
    """Features of unlabeled objects from base training, which refine the prototypes of new classes.

    Args:
        size: The number of stored features. No labels or pixels are stored.
        neighbours: The number of nearest features that a prototype moves towards.
        weight: Their total weight in shots, multiplied by their similarity. 0 disables the refinement.
        rounds: The number of refinement iterations.
    """

    features: Tensor

    def __init__(
        self, channels: int, size: int, neighbours: int = 30, weight: float = 20, rounds: int = 3
    ) -> None:
        super().__init__()
        self.neighbours, self.weight, self.rounds = neighbours, weight, rounds
        self.register_buffer("features", torch.zeros(size, channels))

    def fill(self, features: Tensor, quality: Tensor) -> None:
        """Store the (N, D) `features` with the highest (N,) `quality`."""
        indices = quality.argsort(descending=True, stable=True)[: len(self.features)]
        self.features[: len(indices)] = features[indices]

    def refine(self, prototypes: ClassPrototypes, is_new: Tensor) -> None:
        """Update, in place, the prototypes selected by the (C,) mask `is_new`."""
        features = self.features[self.features.any(1)]
        shots, counts = prototypes.class_means.clone(), prototypes.class_counts[:, None]
        directions = prototypes.directions(features)
        for _ in range(self.rounds):
            similarity = prototypes.directions(prototypes.class_means) @ directions.T
            # An object counts only for its most similar class, which may be a base class.
            similarity = similarity.clamp(min=0) * (similarity == similarity.amax(0))
            top_similarity, closest = similarity.topk(min(self.neighbours, len(features)), dim=1)
            weights = top_similarity * (self.weight / self.neighbours)
            sums = shots * counts + (weights[..., None] * features[closest]).sum(1)
            prototypes.class_means[is_new] = (sums / (counts + weights.sum(1, keepdim=True)))[is_new]
