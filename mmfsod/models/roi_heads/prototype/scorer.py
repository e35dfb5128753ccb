"""Scores that rank the boxes of a class known from a few shots."""

from functools import reduce
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmfsod.errors import UserError
from mmfsod.models.roi_heads.prototype.matcher import Candidates, PrototypeMatcher
from mmfsod.models.roi_heads.prototype.object_bank import ObjectBank
from mmfsod.models.roi_heads.prototype.outline import OutlineHead
from mmfsod.models.roi_heads.prototype.prototypes import ClassPrototypes, Totals
from mmfsod.models.structures import BoxOutputs, FeatureMaps, RoISet, Targets
from mmfsod.ops.boxes import box_area, intersection, iou

# A box with less than this IoU with all ground truth may be an unlabeled object.
NEAR_IOU = 0.2
# A box with this fraction of its area inside a ground-truth box is a part of that object.
MIN_CONTAINMENT = 0.7
# An image counts as partially labeled if this fraction of its class-like boxes is below NEAR_IOU.
UNLABELED_FRACTION = 0.6
# A box's quality rises from 0 to 1 over this range of IoU.
POOR_IOU, GOOD_IOU = 0.3, 0.8


@MODELS.register_module()
class PrototypeScorer(ClassPrototypes):
    """Combines the box head's classifier with prototypes and two estimates of box quality.

    It needs a frozen backbone and class-agnostic regression. The quality estimates train only on boxes that
    overlap the ground truth, so an unlabeled object is never their negative.

    Args:
        backbone_channels: The channel count of the backbone's last map.
        backbone_stride: Its stride.
        in_channels: The width of the box head's embeddings.
        sharpness: The factor of the similarities in the softmax over classes.
        classifier_weight: The weight of the box head's logits in that softmax, and the exponent of its
            foreground probability.
        iou_weight: The exponent of the quality predicted from the embedding.
        outline_weight: The exponent of the quality predicted by `OutlineHead`.
        unlabelled_likeness: In a partially labeled image, a box with this similarity to a prototype and no
            ground-truth overlap is not a negative of the classifier. None disables this.
        bank: The arguments of `ObjectBank`.
        matcher: The arguments of `PrototypeMatcher`.
    """

    argument_keys = dict(bank=ObjectBank, matcher=PrototypeMatcher)

    def __init__(
        self,
        backbone_channels: int,
        backbone_stride: int,
        num_classes: int,
        in_channels: int,
        whitening_power: float = 0.75,
        shrinkage: float = 0.1,
        sharpness: float = 20,
        classifier_weight: float = 0.5,
        iou_weight: float = 1,
        outline_weight: float = 1,
        unlabelled_likeness: float | None = None,
        bank: dict[str, Any] | None = None,
        matcher: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(backbone_channels, num_classes, whitening_power, shrinkage)
        self.stride, self.sharpness = backbone_stride, sharpness
        self.classifier_weight, self.unlabelled_likeness = classifier_weight, unlabelled_likeness
        self.quality_weights = {"iou": iou_weight, "outline": outline_weight}
        self.fc_iou = nn.Linear(in_channels, 1)
        # The most expensive module of the scorer, so it neither runs nor trains if its weight is 0.
        self.outline = OutlineHead().requires_grad_(bool(outline_weight))
        self.bank = ObjectBank(backbone_channels, **bank) if bank else None
        self.matcher = PrototypeMatcher(backbone_channels, self.stride, **matcher) if matcher else None

    def update_prototypes(self, totals: Totals) -> None:
        is_new = (self.class_counts == 0) & (totals.class_counts > 0)
        super().update_prototypes(totals)
        if self.bank:
            self.bank.refine(self, is_new)

    def forward(
        self, maps: FeatureMaps, boxes: Tensor, outputs: BoxOutputs, candidates: Candidates | None = None
    ) -> Tensor:
        """Return (B * P, C) scores in [0, 1] for (B, P, 4) `boxes`. `candidates` come from the matcher."""
        if not torch.jit.is_tracing() and not self.class_means.any():
            raise UserError(
                "PrototypeScorer has no prototypes. Under MMDetection's runner, add PrototypeHook."
            )
        similarity = self.compute_batch_similarity(maps, boxes).flatten(0, 1)
        class_logits = self.sharpness * similarity + self.classifier_weight * outputs.logits[:, :-1]
        foreground = outputs.logits.softmax(1)[:, :-1].sum(1)
        quality = (foreground**self.classifier_weight * self.quality(maps, boxes, outputs))[:, None]
        if self.matcher and candidates:
            quality = quality.view_as(boxes[..., 0])
            quality = self.matcher.blend_quality(quality, boxes, candidates, self).flatten(0, 1)
        # The square root preserves the order, and scales the product to the range of a probability.
        return (class_logits.softmax(1) * similarity.clamp(0, 1) * quality).sqrt()

    def quality(self, maps: FeatureMaps, boxes: Tensor, outputs: BoxOutputs) -> Tensor:
        """Return the (B * P,) class-agnostic localization quality of (B, P, 4) `boxes`."""
        logits = self.compute_quality_logits(maps, list(boxes), outputs.embeddings)
        return reduce(
            torch.mul, (logit.sigmoid() ** self.quality_weights[name] for name, logit in logits.items())
        )

    def compute_batch_similarity(self, maps: FeatureMaps, boxes: Tensor) -> Tensor:
        images = zip(self._split_features(maps), boxes / self.stride, strict=True)
        return torch.stack([self.compute_similarity(*image) for image in images])

    def compute_quality_logits(
        self, maps: FeatureMaps, boxes: list[Tensor], embeddings: Tensor
    ) -> dict[str, Tensor]:
        logits = {"iou": self.fc_iou(embeddings)[:, 0].float()}
        if self.quality_weights["outline"]:
            prototypes = self.directions(self.class_means)
            descriptors = [
                self.outline.compute_descriptors(
                    self.directions(features).to(features.dtype), image_boxes / self.stride, prototypes
                )
                for features, image_boxes in zip(self._split_features(maps), boxes, strict=True)
            ]
            logits["outline"] = self.outline(torch.cat(descriptors))
        return logits

    def find_unlabeled_boxes(self, maps: FeatureMaps, boxes: Tensor, overlap: Tensor) -> Tensor:
        """Return a (B, P) mask of probable unlabeled objects. `overlap` is each box's ground-truth IoU."""
        if self.unlabelled_likeness is None:
            return torch.zeros_like(overlap, dtype=torch.bool)
        is_similar = self.compute_batch_similarity(maps, boxes).amax(2) > self.unlabelled_likeness
        is_far = is_similar & (overlap < NEAR_IOU)
        return is_far & (is_far.sum(1, keepdim=True) > UNLABELED_FRACTION * is_similar.sum(1, keepdim=True))

    def loss(
        self, maps: FeatureMaps, sampled: RoISet, outputs: BoxOutputs, regressed: Tensor, targets: Targets
    ) -> dict[str, Tensor]:
        image = sampled.rois[:, 0].long()
        gt_boxes, valid = targets.boxes[image], targets.valid[image]
        overlap = (iou(regressed[:, None], gt_boxes) * valid).amax(1)
        inside = (intersection(regressed[:, None], gt_boxes) * valid).amax(1)
        is_known = (overlap > NEAR_IOU) | (inside > MIN_CONTAINMENT * box_area(regressed))
        quality_targets = ((overlap[is_known] - POOR_IOU) / (GOOD_IOU - POOR_IOU)).clamp(0, 1)
        boxes = [regressed[is_known & (image == index)] for index in range(len(targets.boxes))]
        logits = self.compute_quality_logits(maps, boxes, outputs.embeddings[is_known])
        losses = {
            f"loss_{name}": F.binary_cross_entropy_with_logits(logit, quality_targets, reduction="sum")
            / max(len(image), 1)
            for name, logit in logits.items()
        }
        return losses | (self.matcher.loss(maps, targets, self) if self.matcher else {})

    def _split_features(self, maps: FeatureMaps) -> list[Tensor]:
        """Return each image's (H, W, D) backbone features, without the batch's padding."""
        features = list(maps.backbone.detach().permute(0, 2, 3, 1))
        if len(features) == 1:
            return features
        sizes = (maps.image_sizes / self.stride).ceil().int().tolist()
        return [image[:height, :width] for image, (width, height) in zip(features, sizes, strict=True)]
