"""Assignment and sampling of a padded batch, with mmfsod's batched classes or any of MMDetection's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models.roi_heads import BaseRoIHead
from mmdet.models.task_modules import AssignResult
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from mmfsod.config.components import get_parameter_keys
from mmfsod.errors import UserError
from mmfsod.models.config_utils import get_module_class, validate_keys
from mmfsod.models.structures import FeatureMaps, Targets
from mmfsod.models.task_modules.assigner import BatchedAssignResult, compute_overlaps

# MMDetection's classes that need inputs which a Faster R-CNN's heads do not have.
_PREDICTIONS = "the predicted boxes or scores of a one-stage head"
MISSING_INPUTS = {
    "ApproxMaxIoUAssigner": "the approximate anchors of Guided Anchoring",
    "DynamicSoftLabelAssigner": _PREDICTIONS,
    "GridAssigner": "YOLO's responsible flags",
    "HungarianAssigner": _PREDICTIONS,
    "MaskPseudoSampler": "instance masks",
    "MultiInsRandomSampler": "CrowdDet's several instances per proposal",
    "MultiInstanceAssigner": "CrowdDet's several instances per proposal",
    "PointAssigner": "points instead of boxes",
    "RegionAssigner": "the anchor grid of Cascade RPN",
    "ScoreHLRSampler": "PISARoIHead and the compiled mmcv op nms_match",
    "SimOTAAssigner": _PREDICTIONS,
    "TaskAlignedAssigner": _PREDICTIONS,
    "TopkHungarianAssigner": _PREDICTIONS,
    "UniformAssigner": _PREDICTIONS,
}


class SampledBoxes(NamedTuple):
    """The S sampled boxes of a whole batch. Each tensor is (S,)."""

    image: Tensor
    box: Tensor  # The index among the image's boxes.
    positive: Tensor
    target: Tensor  # The index of the assigned ground-truth box.
    iou: Tensor
    avg_factor: int  # The sampler's normalizer for the losses.


def complete_train_cfg(train_cfg: Mapping[str, Any], head_class: type) -> dict[str, Any]:
    """Validate the assigner and sampler of a head's `train_cfg`, and add the defaults of omitted keys."""
    is_rpn = not issubclass(head_class, BaseRoIHead)
    name = "model.train_cfg.rpn" if is_rpn else "model.train_cfg.rcnn"
    if not train_cfg.get("assigner"):
        raise UserError(f"{name} needs an assigner.")
    assigner, sampler = (
        dict(train_cfg["assigner"]),
        dict(train_cfg.get("sampler") or {"type": "PseudoSampler"}),
    )
    for key, cfg in (("assigner", assigner), ("sampler", sampler)):
        module_class = get_module_class(cfg, TASK_UTILS)
        missing_inputs = MISSING_INPUTS | ({"OHEMSampler": "the box head of a RoI head"} if is_rpn else {})
        cause = missing_inputs.get(module_class.__name__)
        if cause and (is_rpn or head_class.__module__.startswith("mmfsod.")):
            raise UserError(f"{name}.{key}: {module_class.__name__} needs {cause}. Choose another {key}.")
    sampler_class = get_module_class(sampler, TASK_UTILS)
    if (
        sampler_keys := get_parameter_keys(sampler_class)
    ) is None:  # MMDetection's discard unknown arguments.
        sampler_keys = dict.fromkeys(
            key for base in sampler_class.__mro__[:-1] for key in inspect.signature(base).parameters
        )
    validate_keys(sampler, f"{name}.sampler", ("type", *sampler_keys))
    if (threshold := assigner.get("neg_iou_thr")) is not None:  # MaxIoUAssigner ignores other types.
        assigner["neg_iou_thr"] = tuple(threshold) if isinstance(threshold, Sequence) else float(threshold)
    if is_rpn and "add_gt_as_proposals" in sampler_keys and sampler.setdefault("add_gt_as_proposals", False):
        raise UserError(f"{name}.sampler.add_gt_as_proposals must be False: an RPN trains only on anchors.")
    defaults = dict(pos_weight=-1, allowed_border=-1) if is_rpn else dict(pos_weight=-1)
    return {**defaults, **train_cfg, "assigner": assigner, "sampler": sampler}


def compute_label_weights(positive: Tensor, train_cfg: Mapping[str, Any]) -> Tensor:
    """Return the classification weight of each sample: `train_cfg.pos_weight` if it is `positive`, else 1."""
    return torch.where(positive, float(train_cfg["pos_weight"]) if train_cfg["pos_weight"] > 0 else 1.0, 1.0)


@torch.no_grad()
def assign_and_sample(
    assigner: Any,
    sampler: Any,
    boxes: Tensor,
    valid: Tensor,
    targets: Targets,
    level_sizes: Sequence[int] | None = None,
    maps: FeatureMaps | None = None,
    find_excluded: Callable[[Tensor], Tensor] | None = None,
) -> SampledBoxes:
    """Assign boxes to the ground truth and sample them, per batch where possible and otherwise per image.

    Args:
        assigner: An MMDetection assigner.
        sampler: An MMDetection sampler.
        boxes: (B or 1, N, 4) anchors, or the G ground-truth boxes followed by the proposals.
        valid: (B, N) mask of the boxes that may be sampled.
        targets: The ground truth.
        level_sizes: The number of anchors on each pyramid level, or None for proposals.
        maps: The features, for a sampler that runs the box head.
        find_excluded: Maps the boxes' (B, N) IoUs to a mask of those that must not be negatives.
    """
    gt_count = targets.boxes.shape[1] if level_sizes is None else 0
    level_sizes = level_sizes or [boxes.shape[1]]
    if getattr(assigner, "supports_batch", False):
        assignment = assigner.assign_batch(boxes, valid, targets)
    else:
        assignment = _assign_per_image(assigner, boxes, valid, targets, level_sizes, gt_count)
    if find_excluded:
        assignment = assignment._replace(negative=assignment.negative & ~find_excluded(assignment.iou))
    if getattr(sampler, "supports_batch", False):
        indices, is_sampled = sampler.sample_batch(assignment, level_sizes)
        image, column = is_sampled.nonzero(as_tuple=True)
        box, avg_factor = indices[image, column], len(image)
    else:
        image, box, avg_factor = _sample_per_image(sampler, assignment, boxes, valid, targets, gt_count, maps)
    positive, target, iou = (
        field[image, box] for field in (assignment.positive, assignment.target, assignment.iou)
    )
    return SampledBoxes(image, box, positive, target, iou, avg_factor)


def _assign_per_image(
    assigner: Any, boxes: Tensor, valid: Tensor, targets: Targets, level_sizes: Sequence[int], gt_count: int
) -> BatchedAssignResult:
    gt_numbers = torch.full_like(valid, -1, dtype=torch.long)  # As `AssignResult.gt_inds`.
    numbers = torch.arange(1, gt_count + 1, device=valid.device)
    gt_numbers[:, :gt_count] = torch.where(valid[:, :gt_count], numbers, -1)
    for image, image_boxes in enumerate(boxes.expand(len(valid), -1, -1)):
        is_prior = valid[image].clone()
        is_prior[:gt_count] = False
        ignored = targets.ignored[image] if targets.ignored else None
        validate_ignored_instances(assigner, ignored)
        arguments = dict(gt_instances=targets.get_instances(image), gt_instances_ignore=ignored)
        if "num_level_priors" in inspect.signature(assigner.assign).parameters:
            arguments["num_level_priors"] = [int(level.sum()) for level in is_prior.split(list(level_sizes))]
        gt_numbers[image, is_prior] = assigner.assign(
            InstanceData(priors=image_boxes[is_prior]), **arguments
        ).gt_inds
    max_iou, nearest = compute_overlaps(boxes, valid, targets).max(1)
    positive = gt_numbers > 0
    return BatchedAssignResult(
        torch.where(positive, gt_numbers - 1, nearest), max_iou, positive, gt_numbers == 0
    )


def validate_ignored_instances(assigner: Any, ignored: InstanceData | None) -> None:
    """Reject `ignore_iof_thr` if the data pipeline gives a sample no `ignored_instances`."""
    if ignored is None and getattr(assigner, "ignore_iof_thr", -1) > 0:
        raise UserError(
            "The assigner's ignore_iof_thr needs ignored_instances, which this data pipeline does not "
            "provide. Set it to -1."
        )


def _sample_per_image(
    sampler: Any,
    assignment: BatchedAssignResult,
    boxes: Tensor,
    valid: Tensor,
    targets: Targets,
    gt_count: int,
    maps: FeatureMaps | None,
) -> tuple[Tensor, Tensor, int]:
    gt_numbers = torch.where(assignment.positive, assignment.target + 1, assignment.negative.long() - 1)
    labels = torch.where(assignment.positive, targets.labels.gather(1, assignment.target.long()), -1)
    sampled, avg_factor = [], 0
    for image, image_boxes in enumerate(boxes.expand(len(valid), -1, -1)):
        (rows,) = torch.where(valid[image])
        # The sampler prepends the ground truth itself, after which its indices refer to `rows`.
        priors, gt_instances = rows[rows >= gt_count], targets.get_instances(image)
        fields = (field[image, priors] for field in (gt_numbers, assignment.iou, labels))
        result = sampler.sample(
            AssignResult(len(gt_instances), *fields),
            InstanceData(priors=image_boxes[priors]),
            gt_instances,
            feats=maps and maps.select_image(image),
        )
        sampled.append(rows[torch.cat([result.pos_inds.view(-1), result.neg_inds.view(-1)]).long()])
        avg_factor += result.avg_factor
    images = [torch.full_like(indices, image) for image, indices in enumerate(sampled)]
    return torch.cat(images), torch.cat(sampled), avg_factor
