"""Rebuild mmfsod's baseline detectors from MMDetection's Faster R-CNN config and modules.

NMS and RoIAlign come from torchvision, because mmcv-lite has no compiled operations.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmdet
from mmdet.models import FasterRCNN, RPNHead
from mmdet.registry import MODELS
from mmengine.config import Config
from timm.models.vision_transformer import Attention
from torch import Tensor

from mmfsod.config.values import ConfigValues
from mmfsod.models.backbones.vit import SelfAttention, ViTBackbone
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN

STOCK_CONFIGS = Path(mmdet.__file__).parent / ".mim" / "configs" / "_base_"


@MODELS.register_module()
class BackboneMapRCNN(FasterRCNN):
    """Prepends the backbone's feature map, which imTED's single-level RoI extractor reads."""

    def extract_feat(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.backbone(images)
        return (maps[-1], *self.neck(maps))


@MODELS.register_module()
class PyramidOnlyRPNHead(RPNHead):
    def forward(self, maps: Sequence[Tensor]) -> Any:
        return super().forward(maps[1:])


def build_stock_detector(source: FewShotRCNN, source_config: ConfigValues) -> Any:
    """Build the stock equivalent of `source`, with the same weights and trainable parameters.

    Args:
        source: The mmfsod detector.
        source_config: The `model` section of its config.
    """
    cfg = Config.fromfile(STOCK_CONFIGS / "models" / "faster-rcnn_r50_fpn.py").model
    extractor = cfg.roi_head.bbox_roi_extractor
    extractor.roi_layer.use_torchvision = True
    cfg.test_cfg.rcnn.score_thr = source.test_cfg.rcnn.score_thr
    cfg.backbone.init_cfg = None
    if isinstance(source.backbone, ViTBackbone):
        width = source.layout.backbone_channels
        cfg.type, cfg.rpn_head.type = BackboneMapRCNN.__name__, PyramidOnlyRPNHead.__name__
        cfg.backbone, cfg.neck = source_config["backbone"], dict(source_config["neck"], in_channels=[width])
        extractor.update(out_channels=width, featmap_strides=[source.layout.backbone_stride])
        cfg.roi_head.bbox_head = dict(in_channels=width)
    cfg.roi_head.bbox_head.update(source_config["roi_head"]["bbox_head"], num_classes=len(source.classes))

    model = MODELS.build(cfg)
    for block in list(model.modules()):
        if isinstance(getattr(block, "attn", None), SelfAttention):
            block.attn = Attention(block.attn.proj.in_features, block.attn.num_heads, qkv_bias=True)
    model.load_state_dict(source.state_dict())
    model.is_init = True  # Prevents the runner from reinitializing the weights.
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(source.get_parameter(name).requires_grad)
    return model
