"""The detector's data: MMDetection's structures between modules, and padded tensors inside them.

Inside a module, a batch is one padded tensor with a `valid` mask, so that no step loops over images or
synchronizes with the device. Shapes throughout `mmfsod.models`:

    B  images             G  ground-truth boxes per image (at least 1, with padding)
    A  anchors per image  P  proposals per image
    R  RoIs per batch     C  classes; the label C is the background

Boxes are float32 x1, y1, x2, y2 in the pixels of the resized image.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from mmfsod.errors import UserError
from mmfsod.ops.boxes import clip_boxes


class FeatureLayout(NamedTuple):
    """The channel counts and strides of the feature maps."""

    pyramid_channels: int
    pyramid_strides: list[float]
    backbone_channels: int
    backbone_stride: int


class FeatureMaps(tuple[Tensor, ...]):
    """MMDetection's `x`, the tuple of pyramid levels, with two attributes that slicing preserves.

    Args:
        pyramid: One (B, D, H, W) map per level, finest first.
        backbone: The backbone's last map.
        image_sizes: (B, 2) width and height, without padding.
    """

    _backbone: Tensor | None
    image_sizes: Tensor

    def __new__(
        cls, pyramid: Iterable[Tensor], backbone: Tensor | None = None, image_sizes: Any = None
    ) -> Self:
        maps = super().__new__(cls, pyramid)
        maps._backbone, maps.image_sizes = backbone, image_sizes
        return maps

    @classmethod
    def from_inputs(cls, x: Sequence[Tensor], samples: Sequence[DetDataSample] | None = None) -> FeatureMaps:
        """Convert a stock detector's `x`, with the image sizes of `samples` if `x` has none."""
        maps = x if isinstance(x, FeatureMaps) else cls(x)
        if maps.image_sizes is not None or samples is None:
            return maps
        sizes = torch.tensor([sample.img_shape[1::-1] for sample in samples], dtype=torch.float32)
        return cls(maps, maps._backbone, sizes.to(maps[0].device))

    @property
    def pyramid(self) -> tuple[Tensor, ...]:
        return tuple(self)

    @property
    def backbone(self) -> Tensor:
        if self._backbone is None:
            raise UserError(
                "The RoI head reads the backbone's last map, which this neck does not pass on. "
                "Set model.type='FewShotRCNN', or use SimplePyramid or DilatedPyramid as the neck."
            )
        return self._backbone

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return FeatureMaps(item, self._backbone, self.image_sizes) if isinstance(index, slice) else item

    def select_image(self, index: int) -> FeatureMaps:
        """Return the maps of one image, as a batch of one."""
        backbone = None if self._backbone is None else self._backbone[index, None]
        return FeatureMaps((level[index, None] for level in self), backbone, self.image_sizes[index, None])

    def to_float32(self) -> FeatureMaps:
        """Convert the levels for a stock module, which would compute boxes in their dtype."""
        backbone = None if self._backbone is None else self._backbone.float()
        return FeatureMaps((level.float() for level in self), backbone, self.image_sizes)


class Proposals(NamedTuple):
    """A batch's proposals, by descending score."""

    boxes: Tensor  # (B, P, 4)
    valid: Tensor  # (B, P)
    scores: Tensor | None = None  # (B, P)

    @classmethod
    def from_instances(cls, results: Sequence[InstanceData]) -> Proposals:
        """Pad the `bboxes` of MMDetection's `rpn_results_list`."""
        boxes = [get_box_tensor(result.bboxes).float() for result in results]
        # Samplers generate one random number per padded index, so `to_instances` records the padded size.
        size = max(*(result.get("padded_size", 1) for result in results), *(b.shape[0] for b in boxes))
        indices = torch.arange(size, device=boxes[0].device)
        return cls(
            torch.stack(
                [F.pad(image_boxes, (0, 0, 0, size - image_boxes.shape[0])) for image_boxes in boxes]
            ),
            torch.stack([indices < image_boxes.shape[0] for image_boxes in boxes]),
        )

    def to_instances(self) -> list[InstanceData]:
        """Return MMDetection's `rpn_results_list`, with the fields `bboxes`, `scores` and `labels`."""
        results = []
        for image, valid in enumerate(self.valid.unbind()):
            (indices,) = torch.where(valid)
            result = InstanceData(bboxes=self.boxes[image][indices], labels=torch.zeros_like(indices))
            if self.scores is not None:
                result.scores = self.scores[image][indices]
            result.set_field(valid.shape[0], "padded_size", field_type="metainfo")
            results.append(result)
        return results


class Targets(NamedTuple):
    """A batch's ground truth."""

    boxes: Tensor  # (B, G, 4)
    labels: Tensor  # (B, G)
    valid: Tensor  # (B, G)
    ignored: Sequence[InstanceData | None] | None = None  # Each sample's `ignored_instances`.

    @classmethod
    def from_samples(cls, samples: Sequence[DetDataSample], device: torch.device) -> Targets:
        """Pad the `gt_instances` of `samples`, and move them to `device`."""
        instances = [sample.gt_instances for sample in samples]
        shape, source_device = (len(samples), max(1, *map(len, instances))), instances[0].labels.device
        # Padding is a unit box, so that arithmetic on it stays finite.
        boxes = torch.tensor([0.0, 0.0, 1.0, 1.0], device=source_device).repeat(*shape, 1)
        labels = boxes.new_zeros(shape, dtype=torch.long)
        valid = boxes.new_zeros(shape, dtype=torch.bool)
        for image, objects in enumerate(instances):
            boxes[image, : len(objects)] = get_box_tensor(objects.bboxes)
            labels[image, : len(objects)] = objects.labels
            valid[image, : len(objects)] = True
        boxes, labels, valid = (tensor.to(device, non_blocking=True) for tensor in (boxes, labels, valid))
        return cls(boxes, labels, valid, [sample.get("ignored_instances") for sample in samples])

    def get_instances(self, image: int) -> InstanceData:
        """Return one image's `gt_instances`."""
        valid = self.valid[image]
        return InstanceData(bboxes=self.boxes[image, valid], labels=self.labels[image, valid])


class RoISet(NamedTuple):
    """The RoIs of a training step, each with the ground-truth box assigned to it."""

    rois: Tensor  # (R, 5) image index and box
    labels: Tensor  # (R,)
    target_boxes: Tensor  # (R, 4)
    iou: Tensor  # (R,)


class BoxOutputs(NamedTuple):
    """The box head's outputs."""

    logits: Tensor  # (R, C + 1)
    deltas: Tensor  # (R, 4) or (R, 4 C)
    embeddings: Tensor  # (R, D) input of the classifier


def rescale_boxes(boxes: Tensor, sample: DetDataSample) -> Tensor:
    """Map (N, 4) boxes from the resized image of `sample` to its original image."""
    height, width = sample.ori_shape
    boxes = boxes / boxes.new_tensor(sample.scale_factor).repeat(2)
    return clip_boxes(boxes, boxes.new_tensor([width, height]))
