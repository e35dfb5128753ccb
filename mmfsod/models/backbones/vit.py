"""timm's plain vision transformers as backbones."""

from typing import Any, Self

import torch
from mmdet.registry import MODELS
from timm.layers import Attention
from timm.models import Eva, VisionTransformer, checkpoint_seq
from torch import Tensor, nn

from mmfsod.config.components import get_parameter_keys
from mmfsod.errors import UserError
from mmfsod.models.backbones.base import Backbone
from mmfsod.models.backbones.mae import convert_to_original_names, resize_positions
from mmfsod.models.backbones.timm_backbone import create_timm_model
from mmfsod.ops.attention import attention
from mmfsod.ops.padding import pad_to_multiple

# The layers that only pooling for classification uses.
POOLING_PREFIXES = ("attn_pool.", "fc_norm.")


class SelfAttention(nn.Module):
    """Reuses the layers of a timm attention module with `mmfsod.ops.attention`."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self.num_heads = original.qkv, original.proj, original.num_heads

    def forward(self, tokens: Tensor, **unused_masks: Any) -> Tensor:
        qkv = self.qkv(tokens).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(attention(*qkv.unbind(0)))


def _is_basic_attention(module: Any) -> bool:
    """Whether `SelfAttention` computes the same as `module`: no norms, gates, dropout or other scale."""
    if type(module) is not Attention or module.scale != module.head_dim**-0.5:
        return False
    others = [child for name, child in module.named_children() if name not in ("qkv", "proj")]
    return all(isinstance(child, nn.Identity) or getattr(child, "p", None) == 0 for child in others)


@MODELS.register_module()
class ViTBackbone(Backbone):
    """The last block's patch tokens, as one map. It covers ViT, DeiT, DINOv2, DINOv3 and EVA-02.

    Args:
        arch: timm's name.
        pretrained: A hub name or a path. None gives random weights.
        final_norm: Apply the norm after the last block.
        overrides: Arguments for timm's constructor.
        like_imted: Pad images to two patches, and resize the position embeddings as imTED does instead of as
            timm does. The latter needs MAE's tokens: one class token that has a position embedding.
        skip_norm_pre: With `like_imted`, omit the norm before the first block, for models trained without it.
        frozen_stages: Freeze the embeddings and this many blocks. -1 freezes nothing.
        with_cp: Recompute activations in the backward pass, to save memory.
    """

    argument_keys = dict(
        overrides=(get_parameter_keys(VisionTransformer) or {}) | (get_parameter_keys(Eva) or {})
    )

    def __init__(
        self,
        arch: str,
        pretrained: str | None = None,
        final_norm: bool = True,
        overrides: dict[str, Any] | None = None,
        like_imted: bool = False,
        skip_norm_pre: bool = False,
        frozen_stages: int = -1,
        with_cp: bool = False,
    ) -> None:
        super().__init__()
        if skip_norm_pre and not like_imted:
            raise UserError("backbone.skip_norm_pre=True requires backbone.like_imted=True.")
        self.pretrained, self.skip_norm_pre, self.frozen_stages = pretrained, skip_norm_pre, frozen_stages
        self.vit = vit = create_timm_model(arch, overrides, weight_init="skip" if pretrained else "")
        if not getattr(vit, "dynamic_img_size", False):
            raise UserError(
                f"{arch} is not a ViT for any input size. Set model.backbone.type='TimmBackbone'."
            )
        if frozen_stages > len(vit.blocks):
            raise UserError(f"model.backbone.frozen_stages is {frozen_stages}; {arch} has {len(vit.blocks)}.")
        for block in vit.blocks:
            if _is_basic_attention(getattr(block, "attn", None)):
                block.attn = SelfAttention(block.attn)
        if not final_norm:
            vit.norm = nn.Identity()
        self.out_channels, self.strides = [vit.embed_dim], [vit.patch_embed.patch_size[0]]
        self.size_divisor = self.strides[0] * (2 if like_imted else 1)
        has_mae_tokens = type(vit) is VisionTransformer and vit.num_prefix_tokens == 1 and vit.has_class_token
        self.like_imted = (
            like_imted and has_mae_tokens and not vit.no_embed_class and vit.pos_embed is not None
        )
        vit.set_grad_checkpointing(with_cp)
        frozen_prefixes = POOLING_PREFIXES + tuple(f"blocks.{index}." for index in range(frozen_stages))
        for name, parameter in vit.named_parameters():
            is_embedding = not name.startswith(("blocks.", "norm."))
            if name.startswith(frozen_prefixes) or (is_embedding and frozen_stages >= 0):
                parameter.requires_grad_(False)

    def own_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        unused = (
            "head.",
            "head_dist.",
            "decoder_",
            *(["norm."] if isinstance(self.vit.norm, nn.Identity) else []),
        )
        weights = convert_to_original_names(weights)
        return {f"vit.{name}": tensor for name, tensor in weights.items() if not name.startswith(unused)}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for block in self.vit.blocks[: max(self.frozen_stages, 0)]:
            block.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map normalized (B, 3, H, W) images to one (B, D, H / patch size, W / patch size) map."""
        images = pad_to_multiple(images, self.size_divisor)
        encode = self.encode_like_imted if self.like_imted else self.vit.forward_features
        tokens = encode(images)[:, self.vit.num_prefix_tokens :]
        rows = images.shape[2] // self.strides[0]
        return (tokens.unflatten(1, (rows, -1)).permute(0, 3, 1, 2),)

    def encode_like_imted(self, images: Tensor) -> Tensor:
        """Return the (B, 1 + patches, D) tokens, with imTED's position embeddings."""
        patches, table = self.vit.patch_embed(images), self.vit.pos_embed
        tokens = patches.flatten(1, 2) + resize_positions(table, *patches.shape[1:3])
        class_token = (self.vit.cls_token + table[:, :1]).expand(images.shape[0], -1, -1)
        tokens = torch.cat([class_token, tokens], dim=1)
        tokens = tokens if self.skip_norm_pre else self.vit.norm_pre(tokens)
        tokens = (
            checkpoint_seq(self.vit.blocks, tokens)
            if self.vit.grad_checkpointing
            else self.vit.blocks(tokens)
        )
        return self.vit.norm(tokens)
