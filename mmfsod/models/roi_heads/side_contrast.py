"""The contrastive branch of HTRPN's released code, which differs from the two in its paper."""

from typing import Any

from mmdet.registry import MODELS
from mmengine.model import caffe2_xavier_init
from torch import Tensor, nn

from mmfsod.errors import UserError
from mmfsod.models.roi_heads.batched import BatchedRoIHead
from mmfsod.models.structures import BoxOutputs, FeatureMaps, RoISet


@MODELS.register_module()
class SideContrastRoIHead(BatchedRoIHead):
    """`contrast` reads two linear layers of its own, so its gradient bypasses the box head."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        if not self.contrast:
            raise UserError("SideContrastRoIHead needs a contrast. To train without, use BatchedRoIHead.")
        head, width = self.bbox_head, self.bbox_head.fc_cls.in_features
        first = nn.Linear(self.bbox_roi_extractor.out_channels * head.roi_feat_area, width)
        second = nn.Linear(width, width)
        self.side_fcs = nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, nn.ReLU())
        for layer in (first, second):
            caffe2_xavier_init(layer)

    def get_contrast_features(self, maps: FeatureMaps, sampled: RoISet, outputs: BoxOutputs) -> Tensor:
        return self.side_fcs(self.extract_roi_features(maps, sampled.rois))
