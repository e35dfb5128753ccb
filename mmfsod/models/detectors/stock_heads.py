"""Calls from `FewShotRCNN` to MMDetection's RPN and RoI heads.

These heads expect the samples of `DetDataPreprocessor`, and compute boxes in the dtype of their inputs. They
therefore get complete samples on the device, and run in float32.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmfsod.errors import UserError
from mmfsod.models.config_utils import get_module_class, validate_section
from mmfsod.models.structures import FeatureMaps, Targets
from mmfsod.models.task_modules.sampling import complete_train_cfg, validate_ignored_instances
from mmfsod.ops.precision import autocast


def build_head(cfg: ConfigDict, stage: str) -> Any:
    """Build the head of the `stage` "rpn" or "rcnn", and validate its `train_cfg` and `test_cfg`."""
    head_class, train_cfg = get_module_class(cfg), cfg.train_cfg
    if "previous_class_counts" in cfg or cfg.get("mask_head"):
        key = "model.roi_head.mask_head" if cfg.get("mask_head") else "model.previous_class_counts"
        raise UserError(f"{key} is not supported with {head_class.__name__} in FewShotRCNN.")
    if keys := [key for key in ("refine", "part_penalty") if cfg.test_cfg.get(key)]:
        raise UserError(f"model.test_cfg.rcnn.{keys[0]} needs a BatchedRoIHead, not {head_class.__name__}.")
    stage_cfgs = [train_cfg] if isinstance(train_cfg, Mapping) else train_cfg or []  # A cascade has several.
    if completed := [complete_train_cfg(stage_cfg, head_class) for stage_cfg in stage_cfgs]:
        cfg.train_cfg = completed[0] if isinstance(train_cfg, Mapping) else completed
    head = MODELS.build(cfg)
    for stage_cfg in stage_cfgs:
        validate_section(stage_cfg, f"train_cfg.{stage}", head)
    validate_section(cfg.test_cfg, f"test_cfg.{stage}", head)
    return head


@torch.no_grad()
def predict_proposals(head: Any, maps: FeatureMaps, cfg: Any) -> list[InstanceData]:
    """Return each image's proposals under `cfg`."""
    metas = [sample.metainfo for sample in _build_samples(maps)]
    with autocast(maps[0].device, torch.float32):
        return head.predict_by_feat(*head(maps.to_float32()), batch_img_metas=metas, cfg=cfg)


def predict_detections(head: Any, maps: FeatureMaps, proposals: Sequence[InstanceData]) -> list[InstanceData]:
    """Return each image's detections, in the pixels of the resized image."""
    with autocast(maps[0].device, torch.float32):
        return head.predict(maps.to_float32(), proposals, _build_samples(maps), rescale=False)


def classify_rois(head: Any, maps: FeatureMaps, rois: Tensor) -> tuple[Any, Tensor]:
    """Return the box head, which in a cascade is the first, and its logits for (R, 5) `rois`."""
    stage = (0,) if hasattr(head, "num_stages") else ()
    with autocast(maps[0].device, torch.float32):
        logits = head._bbox_forward(*stage, maps.to_float32(), rois)["cls_score"]
    return head.bbox_head[0] if stage else head.bbox_head, logits


def compute_rpn_losses(head: Any, maps: FeatureMaps, samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
    """Return the RPN's losses, with the names that `TwoStageDetector` gives them."""
    samples = _build_samples(maps, samples, [head.assigner])
    for sample in samples:
        sample.gt_instances.labels = torch.zeros_like(sample.gt_instances.labels)
    with autocast(maps[0].device, torch.float32):
        losses = _reduce_losses(head.loss(maps.to_float32(), samples))
    return {name if "rpn" in name else f"rpn_{name}": value for name, value in losses.items()}


def compute_roi_losses(
    head: Any, maps: FeatureMaps, proposals: Sequence[InstanceData], samples: Sequence[DetDataSample]
) -> dict[str, Tensor]:
    """Return the RoI head's losses, without its accuracy: logged statistics are summed over a batch."""
    assigners = head.bbox_assigner if isinstance(head.bbox_assigner, list) else [head.bbox_assigner]
    with autocast(maps[0].device, torch.float32):
        return _reduce_losses(
            head.loss(maps.to_float32(), proposals, _build_samples(maps, samples, assigners))
        )


def _build_samples(
    maps: FeatureMaps, sources: Sequence[DetDataSample] = (), assigners: Sequence[Any] = ()
) -> list[DetDataSample]:
    if torch.jit.is_tracing():
        raise UserError("ONNX export needs a BatchedRPNHead and a BatchedRoIHead, not MMDetection's heads.")
    shapes = [(height, width) for width, height in maps.image_sizes.int().tolist()]
    samples = [DetDataSample(metainfo=dict(img_shape=shape, pad_shape=shape)) for shape in shapes]
    if sources:
        targets = Targets.from_samples(sources, maps[0].device)
        for image, (sample, source) in enumerate(zip(samples, sources, strict=True)):
            sample.gt_instances = targets.get_instances(image)
            for assigner in assigners:
                validate_ignored_instances(assigner, source.get("ignored_instances"))
            if "ignored_instances" in source:
                sample.ignored_instances = source.ignored_instances
    return samples


def _reduce_losses(losses: Mapping[str, Any]) -> dict[str, Tensor]:
    terms = {name: [value] if isinstance(value, Tensor) else value for name, value in losses.items()}
    return {
        name: torch.stack([term.mean() for term in terms[name]]).sum() for name in terms if "loss" in name
    }
