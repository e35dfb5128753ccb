"""MPSR (Wu et al., 2020): a second branch that trains both classifiers on one object at many scales."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn import functional as F

from mmfsod.errors import UserError
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN, Inputs
from mmfsod.models.roi_heads.bbox_heads.split_fc import SplitFCBBoxHead


@MODELS.register_module()
class MultiScaleRCNN(FewShotRCNN):
    """Also trains on the crops of the `ObjectPyramid` transform. Inference is unchanged.

    Args:
        rpn_levels: For each scale of that transform, the pyramid level that the RPN reads.
        roi_levels: For each scale, the level that the classifier reads.
        refine_weight: The factor of the crops' classification loss.
        **settings: The arguments of `FewShotRCNN`.
    """

    def __init__(
        self,
        rpn_levels: Sequence[int] = (0, 1, 2, 3, 4, 4),
        roi_levels: Sequence[int] = (0, 0, 0, 1, 2, 3),
        refine_weight: float = 0.1,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.rpn_levels, self.roi_levels, self.refine_weight = rpn_levels, roi_levels, refine_weight
        if self.rpn_head.cls_out_channels != 1 or not isinstance(self.roi_head.bbox_head, SplitFCBBoxHead):
            raise UserError("MPSR's branch needs a BatchedRPNHead and a SplitFCBBoxHead.")
        if self.train_cfg and not hasattr(self.rpn_head.sampler, "num"):
            raise UserError("MPSR's branch needs a sampler with a fixed num in model.train_cfg.rpn.")

    def loss(self, batch_inputs: Inputs, batch_data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        losses, samples = super().loss(batch_inputs, batch_data_samples), batch_data_samples
        objectness, logits = self.forward_object_crops(samples)
        labels = torch.cat([sample.object_label for sample in samples]).to(logits.device)
        losses["loss_refine_cls"] = self.refine_weight * F.cross_entropy(
            logits, labels.repeat(len(self.roi_levels))
        )
        if "loss_rpn_cls" in losses:
            # The crops' anchors are positives in the same mean as the sampled ones.
            sampled = len(samples) * self.rpn_head.sampler.num
            total = losses["loss_rpn_cls"] * sampled - F.logsigmoid(objectness).sum()
            losses["loss_rpn_cls"] = total / (sampled + len(objectness))
        return losses

    def forward_object_crops(self, samples: Sequence[DetDataSample]) -> tuple[Tensor, Tensor]:
        """The objectness logits of the crops' central anchors, and their class logits, scale by scale."""
        scales = list(zip(*(sample.get("object_crops", ()) for sample in samples), strict=True))
        if not len(scales) == len(self.rpn_levels) == len(self.roi_levels):
            raise UserError(
                f"train_pipeline gives {len(scales)} object crops per image. It needs an ObjectPyramid with "
                "one scale for each of model.rpn_levels and model.roi_levels."
            )
        objectness, pooled = [], []
        for crops, rpn_level, roi_level in zip(scales, self.rpn_levels, self.roi_levels, strict=True):
            pyramid = self.extract_neck_maps(self.run_backbone(crops), crops)
            anchors = self.rpn_head.forward_single(pyramid[rpn_level])[0]
            # The central 2 x 2 locations of an even map, and 3 x 3 of an odd one.
            center = slice(max(anchors.shape[2] // 2 - 1, 0), (anchors.shape[2] + 1) // 2 + 1)
            objectness.append(anchors[:, :, center, center].flatten())
            pooled.append(F.adaptive_avg_pool2d(pyramid[roi_level], self.roi_head.bbox_head.roi_feat_size))
        logits = self.roi_head.bbox_head.compute_class_logits(torch.cat(pooled))
        return torch.cat(objectness).float(), logits.float()
