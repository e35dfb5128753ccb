"""`import mmdet.models` needs `mmcv._ext`, the compiled ops that mmcv-lite leaves out."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torchvision
from torch import Tensor

EXTENSION_NAME = "mmcv._ext"
SOFT_NMS_METHODS = ("naive", "linear", "gaussian")


def run_soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    groups: Tensor | None = None,
    limit: int = sys.maxsize,
) -> tuple[Tensor, Tensor]:
    """Soft-NMS (Bodla et al., 2017), with the arguments of `mmcv.ops.soft_nms`.

    Args:
        groups: (N,) integers. Boxes of different groups do not affect each other.
        limit: Stop after this many boxes. Later boxes cannot change their scores.

    Returns:
        The indices of the remaining boxes and their decayed scores, by descending score.
    """
    cpu_boxes, remaining = boxes.detach().float().cpu(), scores.detach().float().cpu().clone()
    groups = torch.zeros(len(boxes)) if groups is None else groups.cpu()
    indices: list[int] = []
    final_scores = []
    for _ in range(min(limit, len(boxes))):
        score, index = remaining.max(0)
        if score < (min_score if indices else 0):
            break
        indices.append(int(index))
        final_scores.append(float(score))
        (members,) = torch.where((groups == groups[index]) & (remaining > 0))
        iou = torchvision.ops.box_iou(cpu_boxes[index, None], cpu_boxes[members])[0].nan_to_num()
        if method == "gaussian":
            remaining[members] *= torch.exp(-iou.square() / sigma)
        else:
            remaining[members] *= torch.where(iou < iou_threshold, 1, (1 - iou) * (method == "linear"))
        remaining[index] = -1
    return scores.new_tensor(indices, dtype=torch.long), scores.new_tensor(final_scores)


def _add_offset(boxes: Tensor, offset: int) -> Tensor:
    return boxes.float() + boxes.new_tensor([0, 0, offset, offset]).float()


def _get_roi_align_arguments(options: dict[str, Any]) -> tuple[float, int, int]:
    if options["pool_mode"] == 0:
        raise NotImplementedError("RoIAlign with pool_mode='max' needs a compiled mmcv.")
    return options["spatial_scale"], options["aligned_height"], options["aligned_width"]


class TorchvisionOps(ModuleType):
    """Replaces the compiled module. It has NMS, Soft-NMS and RoIAlign; any other op raises when called."""

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        return torchvision.ops.nms(_add_offset(boxes, offset), scores.float(), iou_threshold)

    @staticmethod
    def softnms(
        boxes: Tensor, scores: Tensor, output: Tensor, method: int, offset: int, **options: Any
    ) -> Tensor:
        indices, scores = run_soft_nms(
            _add_offset(boxes, offset), scores, method=SOFT_NMS_METHODS[method], **options
        )
        output[: len(indices)] = torch.cat([boxes[indices], scores[:, None]], dim=1)
        return indices

    @staticmethod
    def roi_align_forward(
        maps: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **options: Any
    ) -> None:
        arguments = *_get_roi_align_arguments(options), options["sampling_ratio"], options["aligned"]
        output.copy_(torch.ops.torchvision.roi_align(maps.float(), rois.float(), *arguments))

    @staticmethod
    def roi_align_backward(gradient: Tensor, rois: Tensor, *buffers: Tensor, **options: Any) -> None:
        output = buffers[-1]
        arguments = (
            *_get_roi_align_arguments(options),
            *output.shape,
            options["sampling_ratio"],
            options["aligned"],
        )
        output.copy_(torch.ops.torchvision._roi_align_backward(gradient.float(), rois.float(), *arguments))

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_unavailable(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"The op '{name}' needs a compiled mmcv. Install mmcv, not mmcv-lite.")

        return raise_unavailable


def provide_mmcv_ops() -> None:
    if EXTENSION_NAME not in sys.modules and importlib.util.find_spec(EXTENSION_NAME) is None:
        module = TorchvisionOps(EXTENSION_NAME)
        module.__spec__ = ModuleSpec(EXTENSION_NAME, loader=None)
        sys.modules[EXTENSION_NAME] = module


def patch_mmcv_detection() -> None:
    """mmengine looks for the compiled module with `pkgutil.find_loader`, which Python 3.14 removed."""
    from mmengine.utils.dl_utils import misc

    misc.pkgutil = SimpleNamespace(
        find_loader=lambda name: getattr(importlib.util.find_spec(name), "loader", None)
    )
