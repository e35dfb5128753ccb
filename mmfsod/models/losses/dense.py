"""Losses of a head that predicts a score and a box per location. Boxes are in feature map coordinates."""

import torch
from mmdet.models.losses.gfocal_loss import quality_focal_loss_tensor_target
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from mmfsod.ops.boxes import batched_gather, iou

LOCATIONS_PER_OBJECT = 9
# A center may lie this far outside a box, so that an object thinner than one location has a positive.
TOLERANCE = 0.3


def select_central_locations(centers: Tensor, gt_boxes: Tensor, allowed: Tensor) -> Tensor:
    """Return an (..., N) mask of the `allowed` (N, 2) `centers` nearest to the center of (..., 4) boxes."""
    top_left, bottom_right = gt_boxes[..., None, :2], gt_boxes[..., None, 2:]
    inside = allowed & (torch.minimum(centers - top_left, bottom_right - centers).amin(-1) > -TOLERANCE)
    sizes = (bottom_right - top_left).clamp(min=1)
    distance = ((centers - (top_left + bottom_right) / 2) / sizes).square().sum(-1)
    distance = distance.masked_fill(~inside, torch.inf)
    closest = distance.topk(min(LOCATIONS_PER_OBJECT, len(centers)), largest=False).values
    return inside & (distance <= closest[..., -1:])


def compute_dense_losses(
    logits: Tensor, boxes: Tensor, inside_image: Tensor, centers: Tensor, gt_boxes: Tensor, is_queried: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the quality focal loss and the GIoU loss of M maps of N locations.

    An object's central locations regress its box, and their score target is the predicted box's IoU. Every
    other location's score target is 0.

    Args:
        logits: (M, N).
        boxes: (M, N, 4).
        inside_image: (M, N), False on padding.
        centers: (N, 2).
        gt_boxes: (M, G, 4).
        is_queried: (M, G), the boxes that each map should detect.
    """
    central = select_central_locations(centers, gt_boxes, is_queried[..., None] & inside_image[:, None])
    quality, gt_indices = (iou(boxes.detach()[:, None], gt_boxes[:, :, None]) * central).max(1)
    positive, total = quality > 0, quality.sum().clamp(min=1)
    score_loss = quality_focal_loss_tensor_target(
        logits[inside_image, None], quality[inside_image, None], reduction="sum"
    )
    box_losses = generalized_box_iou_loss(boxes[positive], batched_gather(gt_boxes, gt_indices)[positive])
    return score_loss / total, (box_losses * quality[positive]).sum() / total
