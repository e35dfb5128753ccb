"""Self-attention that uses a processor's bfloat16 units."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# Above this token count, the attention maps saved for the backward pass take gigabytes.
MAX_TOKENS_WITH_GRADIENT = 2500
# Excludes cuDNN, which builds a plan for each new token count, and so for nearly every batch.
FUSED_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute scaled dot-product attention and concatenate the heads.

    torch's fused CPU kernel is no faster in bfloat16 than in float32, so that case uses two matrix products
    per head.

    Args:
        query: (B, heads, tokens, head_dim). `key` and `value` have the same shape.

    Returns:
        (B, tokens, heads * head_dim).
    """
    too_large = query.requires_grad and query.shape[2] > MAX_TOKENS_WITH_GRADIENT
    if query.is_cpu and query.dtype == torch.bfloat16 and not too_large:
        heads = zip((query * query.shape[-1] ** -0.5).unbind(1), key.unbind(1), value.unbind(1), strict=True)
        return torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in heads], dim=-1)
    with sdpa_kernel(FUSED_KERNELS):
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
