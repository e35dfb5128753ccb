"""Transforms for training pipelines and inference."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from mmdet.registry import TRANSFORMS
from PIL import Image
from torch import Tensor

from mmfsod.data.images import read_image
from mmfsod.data.records import Box, Record

CROP_MARGIN = 8 / 7


@TRANSFORMS.register_module()
class ResizeTo:
    """Resize an image and its boxes by the largest factor that both limits allow.

    Args:
        long_side: The maximum length of the long side, or a list to sample it from.
        short_side: The same for the short side. Defaults to `long_side`.
        multiple: Both sides are then rounded to a multiple of this.
    """

    def __init__(
        self,
        long_side: int | Sequence[int],
        short_side: int | Sequence[int] | None = None,
        multiple: int = 1,
    ) -> None:
        self.long_side, self.short_side, self.multiple = long_side, short_side or long_side, multiple

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        height, width = results["img"].shape[:2]
        long_side, short_side = _sample_size(self.long_side), _sample_size(self.short_side)
        scale = min(long_side / max(height, width), short_side / min(height, width))
        size = [max(1, round(side * scale / self.multiple)) * self.multiple for side in (width, height)]
        # Bilinear sampling would alias an image that is downscaled by a large factor.
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        results["img"] = cv2.resize(results["img"], size, interpolation=interpolation)
        results["img_shape"] = results["img"].shape[:2]
        results["scale_factor"] = (size[0] / width, size[1] / height)
        if "gt_bboxes" in results:
            results["gt_bboxes"] = results["gt_bboxes"] * np.array(results["scale_factor"] * 2, np.float32)
        return results


def _sample_size(sizes: int | Sequence[int]) -> int:
    return int(np.random.choice(sizes)) if isinstance(sizes, Sequence) else sizes


@TRANSFORMS.register_module()
class ObjectPyramid:
    """MPSR's object pyramid: square crops of one object, sampled from the whole training set.

    Adds `object_crops`, a list of (3, scale, scale) uint8 tensors, and the (1,) `object_label` to the sample.

    Args:
        scales: The side length of each crop.
    """

    def __init__(self, scales: Sequence[int] = (32, 64, 128, 256, 512, 800)) -> None:
        self.scales = scales
        self.objects: list[tuple[Record, Box]] = []

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        dataset = results["dataset"]
        self.objects = self.objects or [(record, box) for record in dataset.records for box in record.boxes]
        record, box = self.objects[np.random.randint(len(self.objects))]
        left, top, right, bottom = box.xyxy
        side = max(round(max(right - left, bottom - top) * CROP_MARGIN), 1)
        x, y = round((left + right - side) / 2), round((top + bottom - side) / 2)
        image = Image.fromarray(read_image(record.path, record.value_ranges))
        # Pillow fills what lies outside the image with zeros.
        square = image.crop((x, y, x + side, y + side))
        results.setdefault("extras", {}).update(
            object_crops=[_crop_and_flip_randomly(square, scale) for scale in self.scales],
            object_label=torch.tensor([dataset.label_by_name[box.label]]),
        )
        return results


def _crop_and_flip_randomly(square: Image.Image, scale: int) -> Tensor:
    side = int(scale * CROP_MARGIN)
    x, y = np.random.randint(side - scale + 1, size=2)
    crop = np.asarray(square.resize((side, side), Image.Resampling.BILINEAR))[y : y + scale, x : x + scale]
    return torch.from_numpy((crop[:, ::-1] if np.random.rand() < 0.5 else crop).copy()).permute(2, 0, 1)
