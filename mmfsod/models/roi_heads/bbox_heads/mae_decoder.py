"""imTED: RoI features straight from the MAE encoder, read by the MAE decoder."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmdet.models.roi_heads.bbox_heads import BBoxHead
from mmdet.registry import MODELS
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from mmfsod.errors import UserError
from mmfsod.models.backbones.base import Pretrained
from mmfsod.models.backbones.mae import convert_to_original_names, resize_positions
from mmfsod.models.backbones.vit import SelfAttention

SMALL_DECODER, BASE_DECODER = dict(width=256, depth=4, heads=8), dict(width=512, depth=8, heads=16)
VIT_B_WIDTH = 768
MAE_GRID = 14
# A CPU decodes this many RoIs at a time. A whole batch, whose size PDC changes at each step, takes longer.
ROI_CHUNK_SIZE = 128
LayerNorm: Any = partial(nn.LayerNorm, eps=1e-6)
logger = logging.getLogger(__name__)


@MODELS.register_module()
class MAEDecoderHead(Pretrained, BBoxHead):
    """Passes a RoI's bins as tokens through the encoder's final norm and MAE's decoder, and averages them.

    Args:
        in_channels: The encoder's width.
        decoder: The `width`, `depth` and `heads`. The default is MAE's decoder for an encoder of this width.
        fresh_decoder: Start the decoder from random weights, even if `pretrained` has one.
        pretrained: The MAE file, as a hub name or a path. In `FewShotRCNN`, the default is the backbone's.
        **settings: The arguments of `BBoxHead`.
    """

    argument_keys = dict(decoder=dict.fromkeys(BASE_DECODER))
    shares_backbone_weights = True
    decoder_pos_embed: Tensor
    fc_cls: nn.Module
    fc_reg: nn.Module
    roi_feat_size: tuple[int, int]

    def __init__(
        self,
        in_channels: int,
        decoder: dict[str, int] | None = None,
        fresh_decoder: bool = False,
        pretrained: str | None = None,
        **settings: Any,
    ) -> None:
        size = decoder or (BASE_DECODER if in_channels >= VIT_B_WIDTH else SMALL_DECODER)
        width = size["width"]
        BBoxHead.__init__(self, in_channels=width, with_avg_pool=True, **settings)
        self.fresh_decoder, self.pretrained = fresh_decoder, pretrained
        self.norm = LayerNorm(in_channels)
        self.decoder_embed = nn.Linear(in_channels, width)
        positions = build_sincos2d_pos_embed([MAE_GRID, MAE_GRID], width)
        # MAE's table starts with a row for the class token.
        self.register_buffer("decoder_pos_embed", F.pad(positions, (0, 0, 1, 0))[None])
        self.decoder_blocks = nn.Sequential(
            *(Block(width, size["heads"], qkv_bias=True, norm_layer=LayerNorm) for _ in range(size["depth"]))
        )
        for block in self.decoder_blocks:
            block.attn = SelfAttention(block.attn)
        self.decoder_box_norm = LayerNorm(width)

    def own_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = convert_to_original_names(weights)
        has_decoder = "decoder_embed.weight" in weights
        if not has_decoder and not self.fresh_decoder:
            if Path(str(self.pretrained)).exists():
                raise UserError(
                    f"{self.pretrained} holds no MAE decoder. Give the whole file (MAE's end in _full.pth), "
                    "or set model.roi_head.bbox_head.fresh_decoder=True."
                )
            logger.info("%s has no decoder, so the box head starts from random weights.", self.pretrained)
        loaded = ("norm.", "decoder_") if has_decoder and not self.fresh_decoder else ("norm.",)
        # Only what is listed here may be missing from the file. A ResNet's has no final norm.
        new = ("fc_cls.", "fc_reg.", "decoder_box_norm.") if "decoder_" in loaded else ""
        initial = {name: tensor for name, tensor in self.state_dict().items() if name.startswith(new)}
        return initial | {name: tensor for name, tensor in weights.items() if name.startswith(loaded)}

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        in_chunks = features.is_cpu and not torch.jit.is_tracing()
        pooled = torch.cat(
            [self.decode(chunk) for chunk in (features.split(ROI_CHUNK_SIZE) if in_chunks else [features])]
        )
        return self.fc_cls(pooled), self.fc_reg(pooled)

    def decode(self, features: Tensor) -> Tensor:
        positions = resize_positions(self.decoder_pos_embed, *self.roi_feat_size)
        tokens = self.decoder_embed(self.norm(features.flatten(2).mT)) + positions
        return self.decoder_box_norm(self.decoder_blocks(tokens).mean(1))
