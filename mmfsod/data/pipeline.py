"""Running MMDetection's transforms: their channel order, the images that they mix in, and their errors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mmfsod.compat  # noqa: F401  # isort: skip
import cv2
import numpy as np
from mmdet.datasets.transforms import (
    CachedMixUp,
    CachedMosaic,
    CopyPaste,
    FixShapeResize,
    RandomCenterCropPad,
)
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes

from mmfsod.errors import UserError, describe_exception

type Results = dict[str, Any]

# A pipeline of only these types gives the same result in RGB, and skips two conversions.
CHANNEL_AGNOSTIC_TYPES = {"ResizeTo", "ObjectPyramid", "RandomFlip", "RandomCrop", "RandomApply", "Compose"}
# By cause: the unsupported types. Their subclasses are supported unless they are listed too.
UNSUPPORTED_TYPES = {
    "reads files, but the pipeline's input already has the image and its boxes": (
        "LoadImageFromFile", "LoadImageFromNDArray", "LoadMultiChannelImageFromFiles", "LoadAnnotations",
        "InferencerLoader",
    ),
    "changes the data format, but mmfsod packs the pipeline's output itself": (
        "PackDetInputs", "ToTensor", "ImageToTensor", "Transpose", "WrapFieldsToLists",
    ),
    "would normalize twice: the detector applies model.mean and model.std, also at inference": ("Normalize",),
    "needs masks, and mmfsod reads only boxes": ("InstaBoost", "SegRescale", "LoadPanopticAnnotations"),
    "needs video frames or track ids": (
        "BaseFrameSample", "UniformRefFrameSample", "LoadTrackAnnotations", "PackTrackInputs",
        "PackReIDInputs",
    ),
    "needs text prompts": ("RandomSamplingNegPos", "LoadTextAnnotations"),
    "needs precomputed proposals": ("LoadProposals", "ProposalBroadcaster"),
    "returns several views, and the detector takes one": ("MultiBranch", "MultiScaleFlipAug", "TestTimeAug"),
    "is a base class, and has no effect": ("ColorTransform", "GeomTransform"),
}  # fmt: skip


class Pipeline:
    """A sequence of transforms, which see BGR images as they do in MMDetection.

    Args:
        configs: The transforms' mmengine dicts.
        load: Returns the unaugmented results of the training image at an index, in RGB.
        image_count: The number of training images.
    """

    def __init__(
        self, configs: Sequence[dict[str, Any]], load: Callable[[int], Results], image_count: int
    ) -> None:
        self.load, self.image_count = load, image_count
        self.uses_bgr = False
        self.names = [f"train_pipeline.{index} ({cfg.get('type')})" for index, cfg in enumerate(configs)]
        self.transforms = []
        for index, cfg in enumerate(configs):
            _validate_types(cfg)
            try:
                transform = TRANSFORMS.build(cfg)
            except Exception as error:  # A constructor may raise anything.
                message = f"The config's {self.names[index]} cannot be built: {describe_exception(error)}"
                raise UserError(message) from error
            self.transforms.append(self._adapt_transform(transform, index))

    def __call__(self, index: int) -> Results:
        """Return the augmented results of an image, with `img` as (H, W, 3) RGB in uint8 or float32."""
        results = self.apply_transforms(index, len(self.transforms))
        image = results["img"]
        if image.dtype != np.uint8:
            image = image.astype(np.float32 if image.dtype.kind == "f" else np.uint8)
        if image.ndim == 2 or self.uses_bgr:
            image = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB if image.ndim == 2 else cv2.COLOR_BGR2RGB)
        return results | {"img": image, "img_shape": image.shape[:2]}

    def apply_transforms(self, index: int, transform_count: int, max_attempts: int = 100) -> Results:
        """Apply the first transforms. As in MMDetection, a random image replaces one that they drop."""
        for _ in range(max_attempts):
            results = self.load(index)
            if self.uses_bgr:
                results["img"] = cv2.cvtColor(results["img"], cv2.COLOR_RGB2BGR)
            for name, transform in zip(self.names, self.transforms[:transform_count], strict=False):
                try:
                    results = transform(results)
                except UserError:
                    raise
                except Exception as error:
                    raise UserError(f"{name} failed: {describe_exception(error)}") from error
                if results is None:
                    break
            else:
                return results
            index = np.random.randint(self.image_count)
        raise UserError(f"{name} dropped {max_attempts} images in a row. Relax its arguments.")

    def _adapt_transform(self, transform: Any, index: int) -> Any:
        """Wrap `transform` or its children if they need other inputs. `index` is its top-level index."""
        self.uses_bgr |= type(transform).__name__ not in CHANNEL_AGNOSTIC_TYPES
        children = getattr(transform, "transforms", None)
        if isinstance(children, list) and all(map(callable, children)):
            transform.transforms = [self._adapt_transform(child, index) for child in children]
        elif hasattr(children, "transforms"):
            self._adapt_transform(children, index)
        if isinstance(transform, CopyPaste) and not transform.paste_by_box:
            raise UserError("CopyPaste needs masks, and mmfsod reads only boxes. Set paste_by_box=True.")
        if isinstance(transform, RandomCenterCropPad):
            return partial(_apply_in_float32, transform)
        if isinstance(transform, CachedMosaic | CachedMixUp):
            return _CachedMixing(transform, self, index)
        return _Mixing(transform, self) if hasattr(transform, "get_indexes") else transform


class _Mixing:
    """Gives a transform such as `Mosaic` its other images, as `MultiImageMixDataset` does."""

    def __init__(self, transform: Any, pipeline: Pipeline) -> None:
        self.transform, self.pipeline = transform, pipeline

    def __len__(self) -> int:
        return self.pipeline.image_count

    def __getitem__(self, index: int) -> Results:
        return self.pipeline.apply_transforms(index, 0)

    def __call__(self, results: Results) -> Results | None:
        indices = np.atleast_1d(self.transform.get_indexes(self))
        others = [self[index] for index in indices]
        if isinstance(self.transform, CopyPaste):  # It requires images of one size.
            height, width = results["img"].shape[:2]
            others = [FixShapeResize(width, height, keep_ratio=True)(other) for other in others]
        mixed = self.transform(results | {"mix_results": others})
        # `CopyPaste` leaves the masks that it made from the boxes, which other transforms would reject.
        return mixed and {key: mixed[key] for key in mixed.keys() - {"mix_results", "gt_masks"}}


class _CachedMixing:
    """Refills the transform's cache for each image. A history would depend on the worker and on resuming.

    The cached images pass through the `transform_count` preceding transforms, as they do in MMDetection.
    """

    def __init__(self, transform: Any, pipeline: Pipeline, transform_count: int) -> None:
        self.transform, self.pipeline, self.transform_count = transform, pipeline, transform_count
        transform.max_cached_images = 5
        if isinstance(transform, CachedMosaic):
            transform.get_indexes = _get_first_three_indices

    def __call__(self, results: Results) -> Results | None:
        is_mosaic = isinstance(self.transform, CachedMosaic)
        indices = np.random.randint(self.pipeline.image_count, size=3 if is_mosaic else 1)
        others = [self.pipeline.apply_transforms(index, self.transform_count) for index in indices]
        for other in others:
            if isinstance(other["gt_bboxes"], np.ndarray):
                other["gt_bboxes"] = HorizontalBoxes(other["gt_bboxes"])
        # `CachedMosaic` mixes only if four images precede the current one.
        self.transform.results_cache = others + others[:1] if is_mosaic else others
        return self.transform(results)


def _apply_in_float32(transform: Any, results: Results) -> Results | None:
    return transform(results | {"img": results["img"].astype(np.float32)})


def _get_first_three_indices(cache: Sequence[Results]) -> list[int]:
    return [0, 1, 2]


def _validate_types(node: Any) -> None:
    if isinstance(node, dict):
        name = str(node.get("type")).rpartition(".")[2]
        for cause, names in UNSUPPORTED_TYPES.items():
            if name in names:
                raise UserError(f"{name} {cause}. Remove it from train_pipeline.")
        # Albumentations has other transforms under the names of MMDetection's.
        node = () if name == "Albu" else list(node.values())
    for child in node if isinstance(node, list | tuple) else ():
        _validate_types(child)
