"""A class-conditional dense head, conditioned on the class's prototype."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmfsod.errors import UserError
from mmfsod.models.losses.dense import compute_dense_losses
from mmfsod.models.necks.dilated import DilatedPyramid
from mmfsod.models.roi_heads.prototype.prototypes import ClassPrototypes
from mmfsod.models.structures import FeatureMaps, Proposals, Targets
from mmfsod.ops.boxes import batched_gather, clip_boxes, iou
from mmfsod.ops.nms import nms_per_image

SIMILARITY_MAP_COUNT, SHARPNESS = 6, 20
# Brings cosines to about unit range.
GAIN = 4
# Top-k locations per class used for rescoring. Their weight rises from 0 at MIN_IOU to 1 at FULL_IOU.
TOPK_CANDIDATES, MIN_IOU, FULL_IOU = 100, 0.5, 0.9
NMS_IOU = 0.6
# Exceeds the range of a similarity, so adding it gives a class priority.
PRIORITY_OFFSET = 4


class LocationFeatures(NamedTuple):
    """A batch's N = H * W locations, in the whitened space of the prototypes."""

    directions: Tensor  # (B, N, D), 0 on padding
    similarity: Tensor  # (B, N, C)
    inside_image: Tensor  # (B, N)
    centers: Tensor  # (N, 2), in feature map coordinates
    size: Sequence[int]  # H, W


class Candidates(NamedTuple):
    """The matcher's top S boxes for Q classes in each image."""

    labels: Tensor  # (B, Q)
    boxes: Tensor  # (B, Q, S, 4)
    scores: Tensor  # (B, Q, S)


class PrototypeMatcher(nn.Module):
    """Detects few-shot classes, which the other heads have learned to treat as background.

    Each query is a single class, so an unlabeled object of another class is a true negative, and the head
    generalizes to any prototype. Its main inputs are similarity maps.

    Args:
        feature_channels: The number of projected feature channels added to the similarity maps.
        queries: The number of classes searched for per image, by descending similarity.
        proposals: The number of proposals per image.
        most_shots: The maximum number of training boxes of a class that the matcher handles.
        noise: The maximum norm of the noise added to unit prototypes in training, to simulate few shots.
        weight: The weight of the matcher's score in a box's quality.
    """

    def __init__(
        self,
        in_channels: int,
        stride: int,
        channels: int = 48,
        dilations: Sequence[int] = (1, 2, 4, 8, 2, 1),
        feature_channels: int = 16,
        queries: int = 2,
        proposals: int = 32,
        most_shots: int = 50,
        noise: float = 1,
        weight: float = 0.5,
    ) -> None:
        super().__init__()
        if min(queries, proposals) < 1 or not 0 <= weight <= 1:
            raise UserError("a matcher needs queries and proposals of 1 or more, and a weight from 0 to 1.")
        self.stride, self.queries, self.proposals = stride, queries, proposals
        self.most_shots, self.noise, self.weight = most_shots, noise, weight
        self.reduce = nn.Linear(in_channels, feature_channels, bias=False)
        self.body = DilatedPyramid([SIMILARITY_MAP_COUNT + feature_channels], channels, dilations, num_outs=1)
        self.output = nn.Conv2d(channels, 5, 3, padding=1)
        nn.init.normal_(self.output.weight, std=0.01)
        # The initial output is a low score and a box of a few locations.
        self.output.bias = nn.Parameter(torch.tensor([-3.0, 1, 1, 1, 1]))

    def forward(self, locations: LocationFeatures, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, Q, N) logits and (B, Q, N, 4) boxes, in feature map coordinates, for (B, Q) `labels`."""
        similarity = compute_similarity_maps(locations, labels)
        features = self.reduce(GAIN * locations.directions)[:, None].expand(*similarity.shape[:3], -1)
        inputs = torch.cat([similarity.to(features.dtype), features], dim=3)
        inputs = inputs * locations.inside_image[:, None, :, None]
        (hidden,) = self.body([inputs.flatten(0, 1).unflatten(1, locations.size).permute(0, 3, 1, 2)])
        outputs = self.output(hidden).float().permute(0, 2, 3, 1).reshape(*similarity.shape[:3], 5)
        distances = outputs[..., 1:].clamp(max=5).exp() - 0.5  # Negative if the center is outside the box.
        corners = [locations.centers - distances[..., :2], locations.centers + distances[..., 2:]]
        return outputs[..., 0], torch.cat(corners, dim=3)

    def loss(self, maps: FeatureMaps, targets: Targets, prototypes: ClassPrototypes) -> dict[str, Tensor]:
        """Compute the losses, querying the classes in each image first and then the most similar others."""
        classes = prototypes.directions(prototypes.class_means)
        noise = F.normalize(torch.randn_like(classes), dim=1) * torch.rand_like(classes[:, :1])
        locations = self._embed_locations(maps, prototypes, F.normalize(classes + self.noise * noise, dim=1))
        present = (F.one_hot(targets.labels, len(classes)) * targets.valid[..., None]).any(1)
        peaks = locations.similarity.amax(1)
        labels = self._select_queries(torch.where(present, PRIORITY_OFFSET + torch.rand_like(peaks), peaks))
        logits, boxes = self(locations, labels)
        is_queried = (targets.labels[:, None] == labels[..., None]) & targets.valid[:, None]
        inside_image, gt_boxes = (
            tensor.repeat_interleave(labels.shape[1], dim=0)
            for tensor in (locations.inside_image, targets.boxes / self.stride)
        )
        logits, boxes, is_queried = logits.flatten(0, 1), boxes.flatten(0, 1), is_queried.flatten(0, 1)
        losses = compute_dense_losses(logits, boxes, inside_image, locations.centers, gt_boxes, is_queried)
        return {"loss_match_score": losses[0], "loss_match_bbox": 2 * losses[1]}

    def search(self, maps: FeatureMaps, prototypes: ClassPrototypes) -> Candidates:
        """Return the candidates of the `queries` most similar classes, few-shot classes first."""
        locations = self._embed_locations(maps, prototypes, prototypes.directions(prototypes.class_means))
        # Penalize locations that are more similar to another class.
        evidence = 1.5 * locations.similarity - 0.5 * locations.similarity.amax(2, keepdim=True)
        labels = self._select_queries(evidence.amax(1) + PRIORITY_OFFSET * self.get_few_shot_mask(prototypes))
        logits, boxes = self(locations, labels)
        scores = logits.sigmoid() * locations.inside_image[:, None]
        scores, indices = scores.topk(torch.sym_min(TOPK_CANDIDATES, scores.shape[2]), dim=2)
        boxes = boxes.gather(2, indices[..., None].expand(-1, -1, -1, 4)) * self.stride
        return Candidates(labels, clip_boxes(boxes, maps.image_sizes[:, None, None]), scores)

    def get_few_shot_mask(self, prototypes: ClassPrototypes) -> Tensor:
        return prototypes.class_counts <= self.most_shots

    def propose(self, candidates: Candidates) -> Proposals:
        """Reduce the candidates to `proposals` boxes per image by NMS."""
        groups = candidates.labels[..., None].expand_as(candidates.scores).flatten(1)
        boxes, scores = candidates.boxes.flatten(1, 2), candidates.scores.flatten(1)
        index, _ = nms_per_image(boxes, scores, groups, dict(iou_threshold=NMS_IOU), self.proposals)
        return Proposals(batched_gather(boxes, index), batched_gather(scores > 0, index) & (index >= 0))

    def blend_quality(
        self, quality: Tensor, boxes: Tensor, candidates: Candidates, prototypes: ClassPrototypes
    ) -> Tensor:
        """Blend the (B, P) `quality` of (B, P, 4) `boxes` with the candidates' scores, to (B, P, C)."""
        overlap = (iou(boxes[:, :, None, None], candidates.boxes[:, None]) - MIN_IOU) / (FULL_IOU - MIN_IOU)
        support = (overlap.clamp(0, 1) * candidates.scores[:, None]).amax(3)
        is_few_shot = self.get_few_shot_mask(prototypes)
        classes = torch.arange(len(is_few_shot), device=is_few_shot.device)
        is_class = candidates.labels[:, None, :, None] == classes
        weights = self.weight * is_few_shot
        return (1 - weights) * quality[..., None] + weights * (support[..., None] * is_class).sum(2)

    def _select_queries(self, priority: Tensor) -> Tensor:
        return priority.topk(torch.sym_min(self.queries, priority.shape[1]), dim=1).indices

    def _embed_locations(
        self, maps: FeatureMaps, prototypes: ClassPrototypes, classes: Tensor
    ) -> LocationFeatures:
        features, size = maps.backbone.detach().permute(0, 2, 3, 1), maps.backbone.shape[2:]
        y, x = torch.meshgrid(*(torch.arange(side, device=features.device) for side in size), indexing="ij")
        coordinates = torch.stack([x, y], dim=2).flatten(0, 1)
        inside_image = (coordinates * self.stride < maps.image_sizes[:, None]).all(2)
        directions = prototypes.directions(features.flatten(1, 2)).to(features.dtype)
        directions = directions * inside_image[..., None]
        similarity = (directions @ classes.T).float()
        return LocationFeatures(directions, similarity, inside_image, coordinates + 0.5, size)


def compute_similarity_maps(locations: LocationFeatures, labels: Tensor) -> Tensor:
    """Compute the matcher's input for (B, Q) `labels`.

    Returns:
        (B, Q, N, 6): the similarity to the class, to the closest other class and to the image's local
        prototype; the first and third relative to their maxima; and the margin between the first two.
    """
    directions, similarity = locations.directions, locations.similarity.transpose(1, 2)
    class_similarity = batched_gather(similarity, labels)
    is_class = labels[..., None] == torch.arange(similarity.shape[1], device=labels.device)
    max_other_similarity = (similarity[:, None] * ~is_class[..., None]).amax(2)
    # The locations nearest to the prototype represent this image's object better than any shot.
    logits = (SHARPNESS * class_similarity).masked_fill(~locations.inside_image[:, None], -torch.inf)
    local_prototype = F.normalize((logits.softmax(2).to(directions.dtype) @ directions).float(), dim=2)
    local = (local_prototype.to(directions.dtype) @ directions.transpose(1, 2)).float()
    relative = [2 * map_ / map_.amax(2, keepdim=True).clamp(min=0.05) for map_ in (class_similarity, local)]
    margin = (SHARPNESS * (class_similarity - max_other_similarity)).sigmoid()
    absolute = [GAIN * map_ for map_ in (class_similarity, max_other_similarity, local)]
    return torch.stack([*absolute, *relative, margin], dim=3)
