"""Box heads and their classifiers."""

from mmfsod.models.roi_heads.bbox_heads.cosine import CosineLinear
from mmfsod.models.roi_heads.bbox_heads.mae_decoder import MAEDecoderHead
from mmfsod.models.roi_heads.bbox_heads.split_fc import SplitFCBBoxHead

__all__ = ["CosineLinear", "MAEDecoderHead", "SplitFCBBoxHead"]
