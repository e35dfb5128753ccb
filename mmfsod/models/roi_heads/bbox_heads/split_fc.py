"""MPSR's box head."""

from typing import Any

from mmdet.models.roi_heads.bbox_heads import ConvFCBBoxHead
from mmdet.registry import MODELS
from torch import Tensor


@MODELS.register_module()
class SplitFCBBoxHead(ConvFCBBoxHead):
    """Two layers for the classifier, with no ReLU after the second, and two others for the regressor."""

    def __init__(self, cls_init_std: float = 0.01, **settings: Any) -> None:
        super().__init__(num_cls_fcs=2, num_reg_fcs=2, **settings)
        if settings.get("init_cfg") is None:
            self.init_cfg.append(dict(type="Normal", std=cls_init_std, override=dict(name="fc_cls")))

    def compute_class_logits(self, features: Tensor) -> Tensor:
        first, second = self.cls_fcs
        return self.fc_cls(second(first(features.flatten(1)).relu()))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        features = features.flatten(1)
        first, second = self.reg_fcs
        return self.compute_class_logits(features), self.fc_reg(second(first(features).relu()).relu())
