"""MAE's tensor names, which timm uses and `transformers` does not, and its position embeddings."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

TRANSFORMERS_TO_ORIGINAL = {
    "vit.embeddings.cls_token": "cls_token",
    "vit.embeddings.position_embeddings": "pos_embed",
    "vit.embeddings.patch_embeddings.projection.": "patch_embed.proj.",
    "vit.encoder.layer.": "blocks.",
    "vit.layernorm.": "norm.",
    "decoder.decoder_layers.": "decoder_blocks.",
    "decoder.": "",
    ".attention.output.dense.": ".attn.proj.",
    ".attention.attention.": ".attn.",
    ".intermediate.dense.": ".mlp.fc1.",
    ".output.dense.": ".mlp.fc2.",
    ".layernorm_before.": ".norm1.",
    ".layernorm_after.": ".norm2.",
}
# The prefixes of the tensors that only MAE's reconstruction of pixels needs.
RECONSTRUCTION_PREFIXES = ("mask_token", "decoder_norm.", "decoder_pred.")


def convert_to_original_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert a state dict to MAE's names and drop its reconstruction layers. Other ViTs are unchanged."""
    renamed = {}
    for name, tensor in weights.items():
        for source, original in TRANSFORMERS_TO_ORIGINAL.items():
            name = name.replace(source, original)
        if not name.startswith(RECONSTRUCTION_PREFIXES):
            renamed[name] = tensor
    for query in [name for name in renamed if ".query." in name]:
        names = [query.replace("query", projection) for projection in ("query", "key", "value")]
        if all(name in renamed for name in names):
            renamed[query.replace("query", "qkv")] = torch.cat([renamed.pop(name) for name in names])
    return renamed


def resize_positions(table: Tensor, rows: int, columns: int) -> Tensor:
    """Resize position embeddings to a grid of `rows` x `columns`.

    The offset of 0.1, which imTED takes from DINO, prevents rounding down and shifts the samples slightly.

    Args:
        table: (1, 1 + S * S, C), starting with the class token's row.

    Returns:
        (1, rows * columns, C).
    """
    side = math.isqrt(table.shape[1] - 1)
    if rows == columns == side:
        return table[:, 1:]
    grid = table[:, 1:].mT.unflatten(2, (side, side))
    factors = (rows + 0.1) / side, (columns + 0.1) / side
    return F.interpolate(grid, scale_factor=factors, mode="bicubic").flatten(2).mT
