"""Memoization of a frozen backbone's feature maps."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor

from mmfsod import __version__
from mmfsod.models.backbones.weights import compute_tensor_checksum
from mmfsod.models.caches.feature_cache import FeatureCache
from mmfsod.ops.padding import pad_and_stack


def compute_image_key(image: Tensor, context: str) -> str:
    """Return the SHA-256 hex digest of `context` and a (3, H, W) image's shape, dtype and pixels."""
    digest = hashlib.sha256(f"{context}{list(image.shape)} {image.dtype}".encode())
    digest.update(image.cpu().permute(1, 2, 0).contiguous().numpy().data)
    return digest.hexdigest()


class CachedFeatures:
    """Looks up a detector's backbone maps by a key that covers all of their inputs, so no entry is stale.

    The key covers the preprocessed pixels, the backbone's weights, `settings`, the device type and the dtype.

    Args:
        cache: The store.
        settings: The backbone's config and the input normalization.
        mirror: Give a flipped image the flipped maps of the unflipped one, which halves the entries.
    """

    def __init__(self, cache: FeatureCache, settings: dict[str, Any], mirror: bool = False) -> None:
        self.cache, self.settings, self.mirror = cache, settings, mirror
        self.invalidate()

    def invalidate(self) -> None:
        """Recompute the checksum of the weights at the next lookup."""
        self._checksum: str | None = None

    @torch.no_grad()
    def extract_maps(self, model: Any, images: Sequence[Tensor], samples: Any = None) -> list[Tensor]:
        """Return the padded (B, D, H, W) backbone maps of `model` for (3, H, W) RGB `images`."""
        self._checksum = self._checksum or compute_tensor_checksum(model.backbone.state_dict())
        identity = dict(
            self.settings, weights=self._checksum, device=model.device.type, dtype=model.compute_dtype
        )
        context = json.dumps(
            [__version__, timm.__version__, model.size_divisor, identity], sort_keys=True, default=str
        )
        per_image = []
        for index, image in enumerate(images):
            is_flipped = bool(samples and samples[index].get("flip"))
            mirror = self.mirror and is_flipped and image.shape[2] % model.size_divisor == 0
            image = image.flip(2) if mirror else image
            key = compute_image_key(image, context)
            if (maps := self.cache.get(key)) is None:
                self.cache.put(key, maps := model.run_backbone([image]))
            per_image.append([(map_[0].flip(2) if mirror else map_[0]).to(model.device) for map_ in maps])
        return [pad_and_stack(level) for level in zip(*per_image, strict=True)]
