"""The detector that every recipe configures."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from mmdet.models.detectors import BaseDetector, TwoStageDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmfsod.errors import UserError
from mmfsod.models.backbones.base import initialize_weights
from mmfsod.models.caches import CachedFeatures, FeatureCache, RoICache
from mmfsod.models.config_utils import (
    STAGE_KEYS,
    fill_config,
    get_module_class,
    validate_keys,
    validate_section,
)
from mmfsod.models.dense_heads import BatchedRPNHead
from mmfsod.models.detectors import shapes, stock_heads
from mmfsod.models.detectors.map_augment import zoom_and_crop
from mmfsod.models.roi_heads import BatchedRoIHead
from mmfsod.models.structures import FeatureMaps, rescale_boxes
from mmfsod.ops.padding import pad_and_stack, pad_to_multiple
from mmfsod.ops.precision import autocast, select_compute_dtype

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)

Inputs = Tensor | Sequence[Tensor]
"""The normalized (B, 3, H, W) batch of `DetDataPreprocessor`, or (3, H, W) RGB images in 0 to 255."""


@MODELS.register_module()
class FewShotRCNN(TwoStageDetector):
    """A two-stage detector whose channel counts and strides follow from its backbone and neck.

    Each module may be mmfsod's or MMDetection's. An argument that follows from another module may be omitted,
    and a conflicting one is an error.

    Args:
        backbone: The backbone's config.
        rpn_head: The RPN head's config.
        roi_head: The RoI head's config.
        test_cfg: `rpn` and `rcnn`. With `mirror`, the heads also run on the backbone's flipped map.
        neck: A neck's config, or a list of them.
        train_cfg: `rpn`, `rpn_proposal` and `rcnn`.
        classes: The class names. Without them, the box head must state `num_classes`.
        frozen: The modules that do not train, such as `backbone` or `roi_head.bbox_head.shared_fcs`.
        map_augment: The `zoom` and `window` of `zoom_and_crop`.
        mean: The RGB mean of the input normalization, by default ImageNet's.
        std: Its standard deviation.
        previous_class_counts: The number of classes before each `fit --add-to`, in ascending order.
        feature_cache: A store for the frozen backbone's maps. See `cache_features`.
        roi_cache: A store for RoI embeddings, if only the output layers train.
        data_preprocessor: For MMDetection's runner. The default converts BGR images and normalizes them.
        init_cfg: MMDetection's initialization config.
    """

    argument_keys = STAGE_KEYS | dict(map_augment=dict(zoom=None, window=None))
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: dict[str, Any],
        rpn_head: dict[str, Any],
        roi_head: dict[str, Any],
        test_cfg: Any,
        neck: Any = None,
        train_cfg: Any = None,
        classes: Sequence[str] | None = None,
        frozen: Sequence[str] = (),
        map_augment: dict[str, Any] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        previous_class_counts: Sequence[int] = (),
        feature_cache: FeatureCache | None = None,
        roi_cache: RoICache | None = None,
        data_preprocessor: dict[str, Any] | None = None,
        init_cfg: Any = None,
    ) -> None:
        preprocessor = _complete_preprocessor_config(data_preprocessor, mean, std)
        # Not TwoStageDetector's constructor: each module's arguments depend on the modules built before it.
        BaseDetector.__init__(self, MODELS.build(preprocessor), init_cfg)
        self.register_buffer("mean", torch.tensor(preprocessor.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(preprocessor.std).view(3, 1, 1), persistent=False)
        self.train_cfg, self.test_cfg = train_cfg and ConfigDict(train_cfg), ConfigDict(test_cfg)

        self.backbone = MODELS.build(backbone)
        backbone_shapes = shapes.infer_backbone_shapes(self.backbone)
        self.neck, pyramid_shapes = shapes.build_neck(neck, backbone_shapes)
        self.layout = shapes.get_layout(backbone_shapes, pyramid_shapes)
        self.size_divisor = pyramid_shapes.size_divisor
        self._is_coarse_first = pyramid_shapes.strides[0] > pyramid_shapes.strides[-1]
        self.rpn_head = self._build_head(shapes.complete_rpn_config(rpn_head, self.layout), "rpn")
        roi_head = shapes.complete_roi_config(
            roi_head, self.layout, len(classes or ()) or None, self.backbone
        )
        head_cfg = (
            roi_head["bbox_head"] if isinstance(roi_head["bbox_head"], Mapping) else roi_head["bbox_head"][0]
        )
        if not classes and "num_classes" not in head_cfg:
            raise UserError("Set model.classes or model.roi_head.bbox_head.num_classes.")
        self.classes = tuple(classes or map(str, range(head_cfg["num_classes"])))
        if previous_class_counts:
            _validate_class_counts(previous_class_counts, len(self.classes))
            roi_head["previous_class_counts"] = previous_class_counts
        self.roi_head = self._build_head(roi_head, "rcnn")

        self.frozen, self.map_augment = tuple(frozen), map_augment
        self._validate_options(len(backbone_shapes.strides))
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)
        self.compute_dtype, self.roi_cache = torch.float32, roi_cache
        backbone = {key: value for key, value in backbone.items() if key != "pretrained"}
        self._backbone_settings = dict(
            backbone=backbone, mean=list(preprocessor.mean), std=list(preprocessor.std)
        )
        self.cached_features: CachedFeatures | None = None
        if feature_cache:
            self.cache_features(feature_cache)

    def _build_head(self, cfg: Mapping[str, Any], stage: str) -> Any:
        head_class = get_module_class(cfg)
        train_cfg, test_cfg = self.train_cfg and self.train_cfg[stage], self.test_cfg[stage]
        name = "model.rpn_head" if stage == "rpn" else "model.roi_head"
        cfg = fill_config(cfg, name, train_cfg=train_cfg, test_cfg=test_cfg)
        if issubclass(head_class, BatchedRPNHead | BatchedRoIHead):
            return MODELS.build(cfg)
        return stock_heads.build_head(cfg, stage)

    def _validate_options(self, backbone_map_count: int) -> None:
        for section, known in STAGE_KEYS.items():
            validate_keys(
                getattr(self, section) or {}, f"model.{section}", self.argument_keys.get(section, known)
            )
        validate_section((self.train_cfg or {}).get("rpn_proposal"), "train_cfg.rpn_proposal", self.rpn_head)
        for key, value in (
            ("map_augment", self.map_augment),
            ("test_cfg.mirror", self.test_cfg.get("mirror")),
        ):
            if value and backbone_map_count > 1:
                raise UserError(f"model.{key} needs a backbone with one map, such as a ViT. Disable it.")
        if self.test_cfg.get("mirror") and not isinstance(self.roi_head, BatchedRoIHead):
            raise UserError("model.test_cfg.mirror needs a BatchedRoIHead. Disable it.")
        if unknown := set(self.frozen) - dict(self.named_modules()).keys():
            raise UserError(f"model.frozen names {min(unknown)!r}, which is not a module of this detector.")

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def scorer(self) -> Any:
        """The RoI head's scorer, or None."""
        return getattr(self.roi_head, "scorer", None)

    def init_weights(self, load_pretrained: bool = True) -> None:
        """Initialize all weights. Fine-tuning passes `load_pretrained=False`, since it overwrites them."""
        initialize_weights(self, super().init_weights, load_pretrained)
        self._invalidate_caches()

    def move_to_device(self, device: torch.device, precision: str = "auto") -> None:
        """Move to `device`, in the dtype that `precision` selects there and in channels-last layout."""
        self.compute_dtype = select_compute_dtype(precision, device)
        self.to(device, memory_format=torch.channels_last)

    def cache_features(self, cache: FeatureCache, mirror: bool = False) -> None:
        """Store the frozen backbone's maps in `cache`. With `mirror`, a flipped image gets a flipped map."""
        if "backbone" not in self.frozen:
            raise UserError("feature_cache needs 'backbone' in model.frozen. Freeze it, or set None.")
        self.cached_features = CachedFeatures(cache, self._backbone_settings, mirror)

    def _invalidate_caches(self) -> None:
        for cache in (self.cached_features, self.roi_cache):
            if cache:
                cache.invalidate()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._invalidate_caches()
        super()._load_from_state_dict(*arguments)

    def train(self, mode: bool = True) -> FewShotRCNN:
        super().train(mode)
        for name in self.frozen:
            self.get_submodule(name).eval()
        return self

    def autocast(self) -> torch.autocast:
        """Return the autocast context for `compute_dtype`. `forward` enters it itself."""
        return autocast(self.device, self.compute_dtype)

    def forward(self, inputs: Inputs, data_samples: Any = None, mode: str = "tensor") -> Any:
        # In float32, an outer context such as AmpOptimWrapper's stays in effect.
        if self.compute_dtype == torch.float32:
            return super().forward(inputs, data_samples, mode)
        with self.autocast():
            return super().forward(inputs, data_samples, mode)

    def loss(self, batch_inputs: Inputs, batch_data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Return the losses and the logged statistics, as scalars."""
        samples = batch_data_samples
        if self.roi_cache and not isinstance(batch_inputs, Tensor) and self.roi_cache.supports_model(self):
            return self.roi_cache.loss(self, batch_inputs, samples)
        if self.map_augment:
            maps, samples = self._extract_augmented_maps(batch_inputs, samples, **self.map_augment)
        else:
            maps = self.extract_feat(batch_inputs, samples)
        # Not `loss_and_predict`: the RoI head samples before the RPN, and a frozen RPN needs no loss.
        proposals = self.propose(maps, self.train_cfg.get("rpn_proposal", self.test_cfg.rpn))
        if isinstance(self.roi_head, BatchedRoIHead):
            losses = self.roi_head.loss(maps, proposals, samples)
        else:
            losses = stock_heads.compute_roi_losses(self.roi_head, maps, proposals, samples)
        if "rpn_head" in self.frozen:
            return losses
        if isinstance(self.rpn_head, BatchedRPNHead):
            return losses | self.rpn_head.loss(maps, samples, classify=self.classify_rois)
        return losses | stock_heads.compute_rpn_losses(self.rpn_head, maps, samples)

    def predict(
        self,
        batch_inputs: Inputs,
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool = True,
        *,
        maps: FeatureMaps | None = None,
        proposal_count: int | None = None,
        max_detections: int | None = None,
    ) -> Sequence[DetDataSample]:
        """Detect objects. The call does not modify the model, so threads may share it.

        Args:
            batch_inputs: The images.
            batch_data_samples: Their metadata.
            rescale: Return boxes in the pixels of the original image.
            maps: The result of `extract_feat` for these images, if it is known.
            proposal_count: Replaces `test_cfg.rpn.max_per_img`, and scales `nms_pre` by the same factor.
            max_detections: Replaces `test_cfg.rcnn.max_per_img`.

        Returns:
            The samples, each with `pred_instances` and with the `proposals` that the RoI head received.
        """
        maps, rpn_cfg, head = (
            maps or self.extract_feat(batch_inputs, batch_data_samples),
            self.test_cfg.rpn,
            self.roi_head,
        )
        if proposal_count and rpn_cfg.max_per_img > 0:
            nms_pre = -(-rpn_cfg.get("nms_pre", -1) * proposal_count // rpn_cfg.max_per_img)
            rpn_cfg = ConfigDict(rpn_cfg, max_per_img=proposal_count, nms_pre=nms_pre)
        if max_detections:
            head = copy.copy(head)
            head.test_cfg = ConfigDict(head.test_cfg, max_per_img=max_detections)
        proposals = self.propose(maps, rpn_cfg)
        proposal_boxes = [result.bboxes for result in proposals]
        if not isinstance(head, BatchedRoIHead):
            results = stock_heads.predict_detections(head, maps, proposals)
        elif self.test_cfg.get("mirror"):
            mirrored = self._mirror_maps(maps)
            results = head.predict(
                maps, proposals, batch_data_samples, mirrored=(mirrored, self.propose(mirrored, rpn_cfg))
            )
        else:
            results = head.predict(maps, proposals, batch_data_samples)
        for sample, result, boxes in zip(batch_data_samples, results, proposal_boxes, strict=True):
            boxes = torch.cat([boxes, result.pop("extra_proposals", boxes[:0])])
            if rescale:
                result.bboxes, boxes = rescale_boxes(result.bboxes, sample), rescale_boxes(boxes, sample)
            sample.pred_instances, sample.proposals = result, InstanceData(bboxes=boxes)
        return batch_data_samples

    def _forward(self, batch_inputs: Inputs, batch_data_samples: Any = None) -> tuple[Any]:
        """Return the RoI head's raw class logits and box deltas for the proposals."""
        maps = self.extract_feat(batch_inputs, batch_data_samples)
        return (self.roi_head(maps, self.propose(maps, self.test_cfg.rpn), batch_data_samples),)

    def propose(self, maps: FeatureMaps, cfg: Any = None) -> list[InstanceData]:
        """Return each image's proposals under `cfg`, by default `test_cfg.rpn`."""
        if isinstance(self.rpn_head, BatchedRPNHead):
            return self.rpn_head.propose(maps, cfg or self.test_cfg.rpn).to_instances()
        return stock_heads.predict_proposals(self.rpn_head, maps, cfg or self.test_cfg.rpn)

    def classify_rois(self, maps: FeatureMaps, rois: Tensor, return_logits: bool = False) -> Tensor:
        """Return the RoI head's (R, C + 1) class probabilities for (R, 5) `rois`, or its logits."""
        if isinstance(self.roi_head, BatchedRoIHead):
            head, logits = self.roi_head.bbox_head, self.roi_head.forward_rois(maps, rois).logits
        else:
            head, logits = stock_heads.classify_rois(self.roi_head, maps, rois)
        if getattr(head, "custom_cls_channels", False):
            logits = head.loss_cls.get_activation(logits).log()
        return logits if return_logits else logits.softmax(1)

    def extract_feat(self, batch_inputs: Inputs, batch_data_samples: Any = None) -> FeatureMaps:
        """Run the backbone and the neck. The samples give the unpadded sizes of a batch tensor."""
        backbone_maps = self.extract_backbone_maps(batch_inputs, batch_data_samples)
        return self.extract_neck_maps(backbone_maps, batch_inputs, batch_data_samples)

    def extract_backbone_maps(self, images: Inputs, samples: Any = None) -> Sequence[Tensor]:
        """Return the backbone's (B, D, H, W) maps. The feature cache serves only unnormalized images."""
        if self.cached_features is None or isinstance(images, Tensor):
            return self.run_backbone(images)
        return self.cached_features.extract_maps(self, images, samples)

    def run_backbone(self, images: Inputs) -> list[Tensor]:
        """Normalize the images if necessary, pad them, and run the backbone without the cache."""
        if isinstance(images, Tensor):
            batch = pad_to_multiple(images, self.size_divisor)
        else:
            normalized = [
                (image.to(self.device, non_blocking=True) - self.mean) / self.std for image in images
            ]
            batch = pad_and_stack(normalized, self.size_divisor)
        return [map_.to(self.compute_dtype) for map_ in self.backbone(batch)]

    def extract_neck_maps(
        self, backbone_maps: Sequence[Tensor], images: Inputs, samples: Any = None
    ) -> FeatureMaps:
        """Run the neck on the backbone's maps of `images`."""
        if isinstance(images, Tensor) and samples:
            sizes = [sample.img_shape[1::-1] for sample in samples]
        else:
            sizes = [(image.shape[2], image.shape[1]) for image in images]
        return self._run_neck(backbone_maps, self.mean.new_tensor(sizes, dtype=torch.float32))

    def _run_neck(self, backbone_maps: Sequence[Tensor], image_sizes: Tensor) -> FeatureMaps:
        levels = self.neck(backbone_maps)
        return FeatureMaps(levels[::-1] if self._is_coarse_first else levels, backbone_maps[-1], image_sizes)

    def _mirror_maps(self, maps: FeatureMaps) -> FeatureMaps:
        """Flipping moves any padding to the left, so each image then extends to the map's right edge."""
        mirrored, heights = maps.backbone.flip(3), maps.image_sizes[:, 1]
        width = heights.new_tensor([mirrored.shape[3] * self.layout.backbone_stride])
        return self._run_neck([mirrored], torch.stack([width.expand_as(heights), heights], dim=1))

    def _extract_augmented_maps(
        self, images: Inputs, samples: Sequence[DetDataSample], zoom: float, window: int
    ) -> tuple[FeatureMaps, list[DetDataSample]]:
        stride, views, view_samples = self.layout.backbone_stride, [], []
        for image, sample in zip(images, samples, strict=True):
            inputs: Inputs = [image]
            if isinstance(images, Tensor):
                inputs = image[None, :, : sample.img_shape[0], : sample.img_shape[1]]
            map_, objects = self.extract_backbone_maps(inputs, [sample])[-1][0], sample.gt_instances
            view, boxes, keep_mask = zoom_and_crop(map_, objects.bboxes / stride, zoom, window)
            objects = InstanceData(bboxes=boxes[keep_mask] * stride, labels=objects.labels[keep_mask])
            views.append(view.to(map_.dtype))
            view_samples.append(DetDataSample(gt_instances=objects))
        sizes = self.mean.new_tensor([view.shape[:0:-1] for view in views], dtype=torch.float32)
        return self._run_neck([pad_and_stack(views)], sizes * stride), view_samples


def _complete_preprocessor_config(cfg: Mapping[str, Any] | None, mean: Any, std: Any) -> ConfigDict:
    stated = {key: value for key, value in dict(mean=mean, std=std).items() if value is not None}
    cfg = fill_config(
        cfg or dict(type="DetDataPreprocessor", bgr_to_rgb=True), "model.data_preprocessor", **stated
    )
    return ConfigDict({"mean": IMAGENET_MEAN, "std": IMAGENET_STD, **cfg})


def _validate_class_counts(counts: Sequence[int], class_count: int) -> None:
    if not all(
        isinstance(upper, int) and lower < upper for lower, upper in pairwise((0, *counts, class_count))
    ):
        raise UserError(
            f"model.previous_class_counts is {counts}; expected ascending integers "
            f"from 1 to {class_count - 1}."
        )
