"""Sampling of the anchors or RoIs of a training step."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.roi_heads import BaseRoIHead
from mmdet.models.task_modules import AssignResult, RandomSampler
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from mmfsod.errors import UserError
from mmfsod.models.task_modules.assigner import BatchedAssignResult


@TASK_UTILS.register_module()
class BatchedRandomSampler(RandomSampler):
    """`RandomSampler`, with a batched implementation. Both implementations call `draw_negatives`.

    Args:
        num: The number of samples per image.
        pos_fraction: The maximum fraction of positives among them.
        per_object: Make every ground-truth box equally likely to give a positive, however few boxes are
            assigned to it. Otherwise a small object among many large ones is rarely sampled.
        neg_pos_ub: The maximum ratio of negatives to positives, or -1 for no limit.
        add_gt_as_proposals: Also sample the ground-truth boxes. The default is True in a RoI head only.
        context: The head that owns the sampler. Heads pass it themselves.
    """

    def __init__(
        self,
        num: int,
        pos_fraction: float,
        per_object: bool = False,
        neg_pos_ub: float = -1,
        add_gt_as_proposals: bool | None = None,
        context: Any = None,
    ) -> None:
        is_roi_head = isinstance(context, BaseRoIHead)
        add_gt_as_proposals = is_roi_head if add_gt_as_proposals is None else add_gt_as_proposals
        super().__init__(num, pos_fraction, neg_pos_ub, add_gt_as_proposals)
        self.per_object, self.anchor_head = per_object, None if is_roi_head else context

    @property
    def supports_batch(self) -> bool:
        """Whether `sample_batch` is equivalent to `sample`, which a subclass may have changed."""
        names = "sample", "_sample_pos", "_sample_neg"
        return all(getattr(type(self), name) is getattr(BatchedRandomSampler, name) for name in names)

    def sample_batch(
        self, assignment: BatchedAssignResult, level_sizes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Sample from each image of a batch.

        Args:
            assignment: The assignment of N boxes per image.
            level_sizes: The number of those boxes on each pyramid level.

        Returns:
            (B, at most `num`) indices, and their validity mask: an image may have too few boxes.
        """
        max_positives = int(self.num * self.pos_fraction)
        positives, is_positive = self._sample_positives(assignment.positive, assignment.target, max_positives)
        positive_count = is_positive.sum(1, keepdim=True)
        count = self.num - positive_count
        if self.neg_pos_ub >= 0:
            count = torch.minimum(count, (self.neg_pos_ub * positive_count.clamp(min=1)).long())
        negatives, is_negative = self.draw_negatives(assignment.negative, count, level_sizes)
        index, valid = torch.cat([positives, negatives], 1), torch.cat([is_positive, is_negative], 1)
        order = (~valid).byte().argsort(dim=1, stable=True)[:, : self.num]
        return index.gather(1, order), valid.gather(1, order)

    def draw_negatives(
        self, negative: Tensor, requested_count: Tensor, level_sizes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Sample the negatives.

        Args:
            negative: (B, N) mask of the candidates.
            requested_count: (B, 1) number to sample from each image.
            level_sizes: The number of boxes on each pyramid level, which sum to N.

        Returns:
            (B, K) indices and their validity mask.
        """
        return _sample_indices(negative, requested_count, self.num)

    def _sample_positives(self, positive: Tensor, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
        positives_per_gt = None
        if self.per_object:
            counts = torch.zeros(len(target), int(target.max()) + 1, device=target.device)
            positives_per_gt = counts.scatter_add_(1, target, positive.float()).gather(1, target)
        return _sample_indices(positive, count, count, positives_per_gt)

    def _sample_pos(self, assign_result: AssignResult, num_expected: int, **kwargs: Any) -> Tensor:
        gt_numbers = assign_result.gt_inds[None]
        if not gt_numbers.numel():
            return gt_numbers[0]
        index, valid = self._sample_positives(gt_numbers > 0, gt_numbers.clamp(min=0), num_expected)
        return index[valid]

    def _sample_neg(self, assign_result: AssignResult, num_expected: int, **kwargs: Any) -> Tensor:
        gt_numbers, level_sizes = assign_result.gt_inds[None], self._count_per_level(kwargs["bboxes"])
        index, valid = self.draw_negatives(
            gt_numbers == 0, gt_numbers.new_tensor([[num_expected]]), level_sizes
        )
        return index[valid]

    def _count_per_level(self, boxes: Any) -> list[int]:
        """Stock heads pass anchors in level order, but not their levels. An anchor's size identifies it."""
        if self.anchor_head is None or type(self).draw_negatives is BatchedRandomSampler.draw_negatives:
            return [len(boxes)]
        # A head builds its generator after its sampler, so the constructor cannot read it.
        base_anchors, boxes = self.anchor_head.prior_generator.base_anchors, get_box_tensor(boxes)
        levels = torch.repeat_interleave(torch.tensor([len(level) for level in base_anchors]))
        base_sizes = torch.cat([level[:, 2:] - level[:, :2] for level in base_anchors])
        if ((torch.cdist(base_sizes, base_sizes, p=1) < 0.1) & (levels[:, None] != levels)).any():
            raise UserError(
                f"{type(self).__name__} infers an anchor's level from its size in this head, but two levels "
                "have anchors of one size. Change the anchor_generator, or use BatchedRPNHead."
            )
        nearest = torch.cdist(boxes[:, 2:] - boxes[:, :2], base_sizes.to(boxes), p=1).argmin(1)
        return levels.to(boxes.device)[nearest].bincount(minlength=len(base_anchors)).tolist()


@TASK_UTILS.register_module()
class HierarchicalSampler(BatchedRandomSampler):
    """Samples an equal number of negative anchors from each pyramid level (HTRPN section 4.1)."""

    def __init__(self, *args: Any, context: Any = None, **kwargs: Any) -> None:
        if isinstance(context, BaseRoIHead):
            raise UserError(
                "HierarchicalSampler needs the pyramid levels of anchors. Use it in train_cfg.rpn."
            )
        super().__init__(*args, **kwargs | {"context": context})

    def draw_negatives(
        self, negative: Tensor, requested_count: Tensor, level_sizes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        levels = negative.split(list(level_sizes), dim=1)
        quotas = split_evenly(torch.stack([level.sum(1) for level in levels], 1), requested_count, self.num)
        indices, valid, start = [], [], 0
        for level, quota in zip(levels, quotas.split(1, dim=1), strict=True):
            index, is_sampled = _sample_indices(level, quota, self.num)
            indices.append(index + start)
            valid.append(is_sampled)
            start += level.shape[1]
        return torch.cat(indices, 1), torch.cat(valid, 1)


def split_evenly(available: Tensor, requested_count: Tensor, max_count: int) -> Tensor:
    """Split (B, 1) `requested_count` <= `max_count` evenly over levels with (B, levels) `available` boxes.

    A level's shortfall goes to the other levels, and the remainder to the coarsest ones.
    """
    sizes = torch.arange(1, max_count + 1, device=available.device)
    totals = torch.minimum(available[:, None], sizes[:, None]).sum(2)
    quotas = torch.minimum(available, (totals <= requested_count).sum(1, keepdim=True))
    has_more = available > quotas
    rank_from_coarsest = has_more.flip(1).cumsum(1).flip(1)
    return quotas + (has_more & (rank_from_coarsest <= requested_count - quotas.sum(1, keepdim=True)))


def _sample_indices(
    eligible: Tensor, count: Tensor | int, max_count: int, inverse_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Sample up to `count` indices per row without replacement (Efraimidis and Spirakis).

    Args:
        eligible: (B, N) bool mask.
        max_count: An upper bound of `count` that is known without reading the device.
        inverse_weights: (B, N), or None for uniform sampling.

    Returns:
        (B, K) indices and their validity mask.
    """
    keys = torch.rand(eligible.shape, device=eligible.device)
    keys = (keys if inverse_weights is None else keys**inverse_weights).masked_fill_(~eligible, -1)
    keys, index = keys.topk(min(max_count, keys.shape[1]), dim=1)
    return index, (keys >= 0) & (torch.arange(index.shape[1], device=index.device) < count)
