"""PDC's proposal offsets: estimating their distribution, and sampling boxes from it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_convert

from mmfsod.errors import UserError
from mmfsod.models.structures import Proposals, Targets
from mmfsod.ops.boxes import batched_gather, iou

# The paper's U*: the half-width, in standard deviations, of the uniform density closest to a normal.
BEST_UNIFORM_RADIUS = 1.4863


def compute_box_offsets(boxes: Tensor, references: Tensor) -> Tensor:
    """Section III-B: the difference in centre and size, in units of the reference's width and height."""
    boxes, references = (box_convert(b, "xyxy", "cxcywh") for b in (boxes, references))
    return (boxes - references) / references[..., [2, 3, 2, 3]]


def apply_offsets(references: Tensor, offsets: Tensor) -> Tensor:
    """Eq. 4, as the inverse of `compute_box_offsets`: box + offset * size."""
    references = box_convert(references, "xyxy", "cxcywh")
    # A wide distribution could otherwise turn a box inside out.
    offsets = torch.cat([offsets[..., :2], offsets[..., 2:].clamp(min=-0.9)], dim=-1)
    return box_convert(references + offsets * references[..., [2, 3, 2, 3]], "cxcywh", "xyxy")


def compute_proposal_offsets(proposals: Proposals, targets: Targets, min_iou: float) -> tuple[Tensor, Tensor]:
    """Compute the offsets of the proposals whose IoU with a ground-truth box is at least `min_iou`.

    Returns:
        (N, 4) offsets from the box with the highest IoU, and that box's (N,) label.
    """
    overlaps = iou(proposals.boxes[:, :, None], targets.boxes[:, None]) * targets.valid[:, None]
    best_iou, closest = overlaps.max(dim=2)
    is_matched = proposals.valid & (best_iou >= min_iou)
    gt_boxes, labels = (batched_gather(field, closest)[is_matched] for field in targets[:2])
    return compute_box_offsets(proposals.boxes[is_matched], gt_boxes), labels


def compute_offset_statistics(offsets: Tensor) -> dict[str, list[float]]:
    """Return the `mean` and `std` of (N, 4) offsets (Eq. 2)."""
    std, mean = torch.std_mean(offsets.double(), dim=0, correction=0)
    return {"mean": mean.tolist(), "std": std.tolist()}


class OffsetSampler:
    """Samples boxes around each ground-truth box (Eq. 3).

    Args:
        distribution: "gaussian" or "uniform".
        per_box: The number of samples per ground-truth box.
        mean: The mean of the four offsets.
        std: Their standard deviation.
        half_width: The half-width of a uniform distribution. The default is the paper's U*, from `std`.
    """

    def __init__(
        self,
        distribution: str = "gaussian",
        per_box: int = 50,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        half_width: float | Sequence[float] | None = None,
    ) -> None:
        if distribution not in ("gaussian", "uniform"):
            raise UserError(f"PDC's distribution is {distribution!r}; choose gaussian or uniform.")
        self.distribution, self.per_box = distribution, per_box
        self.mean, self.std, self.half_width = mean, std, half_width

    def __call__(self, boxes: Tensor) -> Tensor:
        """(N, per_box, 4) boxes for (N, 4) boxes."""
        if self.std is None and (self.half_width is None or self.distribution == "gaussian"):
            raise UserError(
                "PDC has no offset statistics. Fine-tune a base model, set sampling.std, or add "
                "OffsetStatisticsHook under MMDetection's runner."
            )
        noise = boxes.new_empty(len(boxes), self.per_box, 4)
        if self.distribution == "gaussian":
            offsets = noise.normal_() * boxes.new_tensor(self.std)
        elif self.half_width is None:
            offsets = noise.uniform_(-BEST_UNIFORM_RADIUS, BEST_UNIFORM_RADIUS) * boxes.new_tensor(self.std)
        else:
            offsets = noise.uniform_(-1, 1) * boxes.new_tensor(self.half_width)
        return apply_offsets(boxes[:, None], offsets + boxes.new_tensor(self.mean or 0.0))
