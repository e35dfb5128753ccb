"""Export of a detector, with its preprocessing and postprocessing, as one ONNX file."""

import hashlib
import io
import json
import warnings
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mmfsod.compat  # noqa: F401  # isort: skip
import cv2
import numpy as np
import torch
from torch import Tensor, nn

from mmfsod import __version__
from mmfsod.compat.tracing import TraceableCalls
from mmfsod.data.records import Detections
from mmfsod.data.training_set import build_inference_example
from mmfsod.data.transforms import ResizeTo
from mmfsod.errors import UserError
from mmfsod.files import atomic_path
from mmfsod.inference import onnx_validation
from mmfsod.inference.limits import get_limits
from mmfsod.ops.resize import resize_like_opencv
from mmfsod.staging import acquire_lock
from mmfsod.storage.model_file import ModelInfo, find_model_file, load_model

OPSET = 17
OUTPUT_NAMES = ["boxes", "scores", "labels"]
PRECISIONS = ("fp32", "fp16", "int8")
MAX_FIXED_SIDE = 8192
# The (width, height) of the tracing image and of three validation images, relative to the model's long side.
RELATIVE_SIZES = [(0.9, 0.6), (1.2, 1.7), (1.1, 0.4), (0.7, 0.8)]
EXPORTER_WARNINGS = [
    # The TorchScript exporter is deprecated, but its successor fails on this graph: see `_trace_pipeline`.
    (DeprecationWarning, "You are using the legacy TorchScript-based ONNX export"),
    (DeprecationWarning, "The feature will be removed. Please remove usage of this function"),
    (FutureWarning, "`torch.jit.script` is not supported in Python 3.14"),
    # This concerns negative indices, which the model does not use.
    (UserWarning, "Exporting aten::index operator of advanced indexing"),
    # A strided slice stays a node of the graph, which changes no result.
    (UserWarning, "Constant folding - Only steps=1 can be constant folded"),
]


class EndToEndPipeline(nn.Module):
    """A traceable module that resizes an image, runs `model` and rescales the boxes to the image."""

    def __init__(self, model: Any, info: ModelInfo) -> None:
        super().__init__()
        self.model, self.test_size, self.limits = model, info.test_size, get_limits(info)._asdict()

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map a (H, W, 3) uint8 RGB image to (N, 4) xyxy boxes, (N,) scores and (N,) labels."""
        resize = ResizeTo(**self.test_size)
        with TraceableCalls():
            source = torch.zeros((), dtype=torch.float64).new_tensor(image.shape[:2])
            sides = source.new_tensor([resize.long_side, resize.short_side])
            scale = (sides / torch.stack([source.max(), source.min()])).min()
            target = (source * scale / resize.multiple).round().long().clamp(min=1) * resize.multiple
            resized = resize_like_opencv(image, source, target, scale < 1).permute(2, 0, 1)
            factors = target / source
            sample = SimpleNamespace(ori_shape=(source[0], source[1]), scale_factor=(factors[1], factors[0]))
            return self._predict(resized, sample)

    @torch.no_grad()
    def detect_untraced(self, image: np.ndarray) -> Detections:
        """Return the reference for `forward`: the result with OpenCV's resizing and torch's functions."""
        outputs = self._predict(*build_inference_example(image, self.test_size))
        return Detections(*(tensor.numpy() for tensor in outputs))

    def _predict(self, image: Tensor, sample: Any) -> tuple[Tensor, Tensor, Tensor]:
        instances = self.model.predict([image], [sample], **self.limits)[0].pred_instances
        return instances.bboxes, instances.scores, instances.labels


def export_onnx(
    path: Path,
    out: Path | None = None,
    precision: str = "fp32",
    size: int | tuple[int, int] | None = None,
    images: Path | None = None,
) -> Path:
    """Export a model, and validate the graph.

    Args:
        path: A model file or its directory.
        out: The ONNX file, which must not exist. The default is next to the model file.
        precision: One of `PRECISIONS`.
        size: The only (width, height) that the graph accepts, or the side of a square. None accepts any.
        images: The images on which fp16 or int8 is compared with fp32. The default is the training images.

    Returns:
        The path of the ONNX file. No file is written if the validation fails.
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError("ONNX export requires onnx and onnxruntime. Run: pip install onnx onnxruntime")
    if precision not in PRECISIONS:
        raise UserError(f"precision is {precision!r}; choose one of {', '.join(PRECISIONS)}.")
    if images is not None and precision == "fp32":
        raise UserError("--images is for the check of --precision fp16 or int8. Leave it out.")
    model_file, size = find_model_file(path), None if size is None else _parse_size(size)
    suffix = (f".{size[0]}x{size[1]}" if size else "") + ("" if precision == "fp32" else f".{precision}")
    out = out or model_file.with_suffix(f"{suffix}.onnx")
    with acquire_lock(out.parent / f".{out.name}.lock", f"Another run is writing to {out}. Wait for it."):
        if out.exists():
            raise UserError(f"{out} exists. Delete it, or choose another --out.")
        content = _build_onnx(model_file, precision, size, images)
        with atomic_path(out) as temporary_path:
            temporary_path.write_bytes(content)
    return out


def _parse_size(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(x, Integral) and 1 <= int(x) <= MAX_FIXED_SIDE for x in sides):
        raise UserError(f"The size is {size!r}; expected a width and a height from 1 to {MAX_FIXED_SIDE}.")
    return int(sides[0]), int(sides[1])


def _build_onnx(model_file: Path, precision: str, size: tuple[int, int] | None, images: Path | None) -> bytes:
    import onnx

    from mmfsod.inference.onnx_precision import convert_precision

    model, info = load_model(model_file)
    check_images = []
    if precision != "fp32":
        check_images = onnx_validation.read_check_images(model_file, images, info.value_ranges)
    long_side = info.test_size["long_side"]
    traced_image, *test_images = (
        onnx_validation.make_test_image(size or (round(long_side * x), round(long_side * y)), seed)
        for seed, (x, y) in enumerate(RELATIVE_SIZES)
    )
    pipeline = EndToEndPipeline(model, info).eval()
    content = _trace_pipeline(pipeline, traced_image, is_size_fixed=bool(size))
    detect_float32 = onnx_validation.load_graph(content)
    onnx_validation.validate_tracing(pipeline.detect_untraced, detect_float32, test_images)

    proto = onnx.load_from_string(content)
    if precision != "fp32":
        convert_precision(proto.graph, precision)
        if size:
            check_images = [cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in check_images]
        detect_reduced = onnx_validation.load_graph(proto.SerializeToString())
        onnx_validation.validate_precision(
            detect_float32, detect_reduced, check_images or test_images, info.score_thr
        )
    metadata = dict(classes=json.dumps(info.classes), score_thr=str(info.score_thr), precision=precision)
    metadata |= dict(
        mmfsod=__version__, graph_sha256=hashlib.sha256(proto.graph.SerializeToString()).hexdigest()
    )
    onnx.helper.set_model_props(proto, metadata)
    return proto.SerializeToString()


def _trace_pipeline(pipeline: EndToEndPipeline, image: np.ndarray, is_size_fixed: bool) -> bytes:
    """Export by tracing: `torch.export` rejects the data-dependent resized shape and number of boxes."""
    axes = {name: {0: "detections"} for name in OUTPUT_NAMES}
    if not is_size_fixed:
        axes["image"] = {0: "height", 1: "width"}
    buffer: Any = io.BytesIO()
    graph_options: dict[str, Any] = dict(
        input_names=["image"], output_names=OUTPUT_NAMES, dynamic_axes=axes, opset_version=OPSET
    )
    with warnings.catch_warnings(), torch.no_grad():
        # The tracer warns about every use of a shape; the validation at other sizes covers those.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
        for category, message in EXPORTER_WARNINGS:
            warnings.filterwarnings("ignore", message, category)
        torch.onnx.export(pipeline, (torch.from_numpy(image),), buffer, dynamo=False, **graph_options)
    return buffer.getvalue()
