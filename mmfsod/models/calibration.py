"""Gradient-free measurements over training images: prototypes, proposal offsets and the object bank.

Each function takes this rank's `Batches`, and combines the results of all ranks.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine.dist import all_gather_object, all_reduce
from torch import Tensor

from mmfsod.errors import UserError
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN, Inputs
from mmfsod.models.roi_heads.prototype.object_bank import select_unlabeled_objects
from mmfsod.models.structures import FeatureMaps, Proposals, Targets
from mmfsod.models.task_modules.offsets import compute_offset_statistics, compute_proposal_offsets
from mmfsod.ops.box_pooling import pool_box_means

Batches = Iterable[tuple[Inputs, Sequence[DetDataSample]]]


@torch.no_grad()
def update_prototypes(model: FewShotRCNN, batches: Batches) -> None:
    """Add the ground-truth boxes of `batches` to the prototypes of the model's scorer."""
    if "backbone" not in getattr(model, "frozen", ()):
        raise UserError("Prototypes are measured once, so their backbone must be in model.frozen.")
    scorer, stride = model.eval().scorer, model.layout.backbone_stride
    totals = scorer.create_totals()
    for inputs, samples in batches:
        with model.autocast():
            maps = model.extract_backbone_maps(inputs)[-1].permute(0, 2, 3, 1)
        targets = Targets.from_samples(samples, model.device)
        for image, (features, sample) in enumerate(zip(maps, samples, strict=True)):
            if isinstance(inputs, Tensor):
                features = features[: -(-sample.img_shape[0] // stride), : -(-sample.img_shape[1] // stride)]
            objects = targets.get_instances(image)
            scorer.accumulate_statistics(totals, features, objects.bboxes / stride, objects.labels)
    for total in totals:
        all_reduce(total)
    scorer.update_prototypes(totals)


@torch.no_grad()
def measure_offset_statistics(model: Any, batches: Batches, min_iou: float) -> dict[str, Any] | None:
    """Return PDC's Eq. 2 over the test-time proposals of any two-stage detector, or None if none matches."""
    rows = [compute_proposal_offsets(*view[1:], min_iou)[0] for view in _iterate_proposals(model, batches)]
    if not len(offsets := _gather_rows(rows)):
        return None
    return {**compute_offset_statistics(offsets), "proposals": len(offsets), "min_iou": min_iou}


@torch.no_grad()
def update_object_bank(model: FewShotRCNN, batches: Batches) -> None:
    """Fill the scorer's bank with the features of likely objects that have no ground-truth box."""
    scorer, rows = model.scorer, []
    for maps, proposals, targets in _iterate_proposals(model, batches):
        with model.autocast():
            boxes, outputs = model.roi_head.regress_boxes(maps, proposals)
            boxes = boxes.view_as(proposals.boxes)
            qualities = scorer.quality(maps, boxes, outputs).view_as(proposals.valid)
            for image, valid in enumerate(proposals.valid):
                candidates, quality = boxes[image, valid], qualities[image, valid]
                indices = select_unlabeled_objects(candidates, quality, targets.get_instances(image).bboxes)
                means = pool_box_means(
                    maps.backbone[image].permute(1, 2, 0), candidates[indices] / scorer.stride
                )
                rows.append(torch.cat([means, quality[indices, None]], dim=1))
    entries = _gather_rows(rows).to(model.device)
    scorer.bank.fill(entries[:, :-1], entries[:, -1])


def _iterate_proposals(model: Any, batches: Batches) -> Iterator[tuple[FeatureMaps, Proposals, Targets]]:
    model.eval()
    for inputs, samples in batches:
        if isinstance(model, FewShotRCNN):
            with model.autocast():
                maps = model.extract_feat(inputs, samples if isinstance(inputs, Tensor) else None)
                results = model.propose(maps)
        else:
            maps = FeatureMaps.from_inputs(model.extract_feat(inputs), samples)
            results = model.rpn_head.predict(maps, samples)
        yield maps, Proposals.from_instances(results), Targets.from_samples(samples, maps[0].device)


def _gather_rows(rows: list[Tensor]) -> Tensor:
    shards = all_gather_object([chunk.cpu().numpy() for chunk in rows])
    return torch.cat([torch.from_numpy(chunk) for shard in shards for chunk in shard])
