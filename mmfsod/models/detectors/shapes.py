"""Inference of the channel counts and strides that a detector's modules pass to each other."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models.necks import FPN
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from torch import Tensor, nn

from mmfsod.config.components import get_parameter_keys
from mmfsod.errors import UserError
from mmfsod.models.backbones.base import Backbone
from mmfsod.models.config_utils import fill_config, get_module_class
from mmfsod.models.structures import FeatureLayout

PROBE_SIZE = 256


class MapShapes(NamedTuple):
    """The outputs of a backbone or a neck, for images padded to a multiple of `size_divisor`."""

    channels: list[int]
    strides: list[Any]
    size_divisor: int


def infer_backbone_shapes(backbone: Any) -> MapShapes:
    """Return the shapes that a `Backbone` declares, or measure those of any other backbone."""
    if isinstance(backbone, Backbone):
        return MapShapes(list(backbone.out_channels), list(backbone.strides), backbone.size_divisor)
    shapes = _measure_shapes(_run_probe(backbone, torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE)), PROBE_SIZE, 1)
    return shapes._replace(size_divisor=max(shapes.strides))


def build_neck(cfg: Any, shapes: MapShapes) -> tuple[nn.Module, MapShapes]:
    """Build a neck, a list of necks or, for None, the identity. Also returns the shapes of its outputs."""
    if cfg is None:
        return nn.Identity(), shapes
    if not isinstance(cfg, Mapping):
        necks = nn.Sequential()
        for neck_cfg in cfg:
            module, shapes = build_neck(neck_cfg, shapes)
            necks.append(module)
        return necks, shapes
    neck_class = get_module_class(cfg)
    if neck_class.__name__ == "RFP":
        raise UserError("model.neck: RFP needs the image as an input, which only DetectoRS passes on.")
    neck: Any = MODELS.build(fill_config(cfg, "model.neck", in_channels=_get_in_channels(neck_class, shapes)))
    if hasattr(neck, "stride_factors"):
        strides = [shapes.strides[-1] * factor for factor in neck.stride_factors]
    elif isinstance(neck, FPN):
        strides = [shapes.strides[neck.start_level] * 2**level for level in range(neck.num_outs)]
    else:
        return neck, _measure_neck(neck, shapes)
    return neck, MapShapes([neck.out_channels] * len(strides), strides, shapes.size_divisor)


def _get_in_channels(neck_class: type, shapes: MapShapes) -> Any:
    if neck_class.__name__ == "YOLOV3Neck":
        return shapes.channels[::-1]
    parameter = inspect.signature(neck_class).parameters.get("in_channels")
    takes_one_count = neck_class.__name__ in ("DilatedEncoder", "DyHead") or (
        parameter and parameter.annotation is int
    )
    return shapes.channels[-1] if takes_one_count else shapes.channels


def _measure_neck(neck: nn.Module, shapes: MapShapes) -> MapShapes:
    def run_neck(size: int) -> Sequence[Tensor]:
        levels = zip(shapes.channels, shapes.strides, strict=True)
        return _run_probe(
            neck, [torch.zeros(1, width, *[int(size // stride)] * 2) for width, stride in levels]
        )

    size = math.lcm(shapes.size_divisor, int(8 * shapes.strides[-1]))
    try:
        measured = _measure_shapes(run_neck(size), size, shapes.size_divisor)
    except (RuntimeError, AssertionError) as error:  # Includes the NotImplementedError of a compiled op.
        raise UserError(
            f"model.neck: {type(neck).__name__} fails on maps with the channels {shapes.channels}: {error!r}"
        ) from error
    try:
        run_neck(size + shapes.size_divisor)
    except RuntimeError:  # The neck needs each level to be exactly half the size of the previous one.
        return measured._replace(size_divisor=math.lcm(shapes.size_divisor, max(measured.strides)))
    return measured


@torch.no_grad()
def _run_probe(module: nn.Module, inputs: Any) -> Sequence[Tensor]:
    module.eval()
    outputs = module(inputs)
    module.train()
    return outputs


def _measure_shapes(maps: Sequence[Tensor], size: int, size_divisor: int) -> MapShapes:
    strides = [round(size / map_.shape[2]) for map_ in maps]
    return MapShapes([map_.shape[1] for map_ in maps], strides, size_divisor)


def get_layout(backbone: MapShapes, pyramid: MapShapes) -> FeatureLayout:
    """Combine the shapes of the backbone and the neck, with the pyramid's levels from fine to coarse."""
    if len(set(pyramid.channels)) > 1:
        raise UserError(
            f"model.neck gives levels with {pyramid.channels} channels; the heads need equal counts."
        )
    return FeatureLayout(
        pyramid.channels[0], sorted(pyramid.strides), backbone.channels[-1], backbone.strides[-1]
    )


def complete_rpn_config(cfg: Any, layout: FeatureLayout) -> ConfigDict:
    """Add the arguments of an RPN head that follow from `layout`."""
    name = "model.rpn_head"
    cfg = fill_config(_decode_for_iou_loss(cfg, name), name, in_channels=layout.pyramid_channels)
    if "anchor_generator" not in cfg:
        raise UserError(f"{name} needs an anchor_generator.")
    strides = layout.pyramid_strides
    cfg.anchor_generator = fill_config(cfg.anchor_generator, f"{name}.anchor_generator", strides=strides)
    return cfg


def complete_roi_config(
    cfg: Any, layout: FeatureLayout, class_count: int | None, backbone: nn.Module
) -> ConfigDict:
    """Add the arguments of a RoI head's modules that follow from `layout`, the classes and the backbone."""
    cfg, name = ConfigDict(cfg), "model.roi_head"
    extractor = cfg.bbox_roi_extractor = _complete_extractor_config(cfg.bbox_roi_extractor, layout)
    parameter = inspect.signature(get_module_class(extractor)).parameters.get("output_size")
    default_size = parameter.default if parameter else 7
    values = {} if class_count is None else dict(num_classes=class_count)
    if not cfg.get("shared_head"):
        size = extractor.get("roi_layer", extractor).get("output_size", default_size)
        values.update(in_channels=extractor.out_channels, roi_feat_size=size)

    def complete_bbox_head(head: Any) -> ConfigDict:
        head_class = get_module_class(head)
        accepted = {key: values[key] for key in values.keys() & (get_parameter_keys(head_class) or values)}
        head = fill_config(_decode_for_iou_loss(head, f"{name}.bbox_head"), f"{name}.bbox_head", **accepted)
        if getattr(head_class, "shares_backbone_weights", False) and isinstance(backbone, Backbone):
            head.setdefault("pretrained", backbone.pretrained)
        return head

    is_cascade = not isinstance(cfg.bbox_head, Mapping)
    cfg.bbox_head = (
        list(map(complete_bbox_head, cfg.bbox_head)) if is_cascade else complete_bbox_head(cfg.bbox_head)
    )
    if cfg.get("scorer"):
        shape = dict(backbone_channels=layout.backbone_channels, backbone_stride=layout.backbone_stride)
        cfg.scorer = fill_config(cfg.scorer, f"{name}.scorer", **shape)
    return cfg


def _complete_extractor_config(cfg: Mapping[str, Any], layout: FeatureLayout) -> ConfigDict:
    name, extractor_class = "model.roi_head.bbox_roi_extractor", get_module_class(cfg)
    channels, strides = layout.pyramid_channels, layout.pyramid_strides
    if getattr(extractor_class, "reads_backbone", False):
        cfg = fill_config(cfg, name, pyramid_channels=channels, pyramid_strides=strides)
        channels, strides = layout.backbone_channels, [layout.backbone_stride]
    elif cfg.get("featmap_strides"):
        strides = strides[: len(cfg["featmap_strides"])]
    else:  # As in FPN, the coarsest of five levels serves only the RPN.
        strides = strides[: cfg.get("num_levels") or 4]
    if cfg.get("aggregation") == "concat":
        channels *= len(strides)
    return fill_config(cfg, name, out_channels=channels, featmap_strides=strides)


def _decode_for_iou_loss(cfg: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """An IoU loss compares boxes. MMDetection would pass it deltas without `reg_decoded_bbox`."""
    if cfg.get("loss_bbox") and get_module_class(cfg["loss_bbox"]).__module__.endswith(".iou_loss"):
        return fill_config(cfg, name, reg_decoded_bbox=True)
    return cfg
