"""Checks of an ONNX graph: float32 against PyTorch, and a reduced precision against float32."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from mmfsod.data.formats.coco import read_coco_json
from mmfsod.data.images import read_image
from mmfsod.data.media import find_files, is_video
from mmfsod.data.records import Detections
from mmfsod.data.value_ranges import ValueRanges
from mmfsod.errors import UserError
from mmfsod.evaluation.matching import pairwise_iou
from mmfsod.storage.filenames import SHOTS_FILE

MIN_AGREEMENT = 0.8
CHECK_IMAGE_COUNT, MIN_BOXES_PER_IMAGE = 5, 3
# Reduced precision changes which of two overlapping boxes survives NMS.
MIN_IOU, MAX_SCORE_DIFFERENCE = 0.5, 0.15

type DetectFunction = Callable[[np.ndarray], Detections]

logger = logging.getLogger(__name__)


def load_graph(content: bytes) -> DetectFunction:
    """Return a function that runs the serialized ONNX model on an (H, W, 3) image, on the CPU."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda image: Detections(*session.run(None, {"image": image}))


def make_test_image(size: tuple[int, int], seed: int = 0) -> np.ndarray:
    """Return smooth random colors of (width, height) `size`."""
    colors = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return cv2.resize(colors, size, interpolation=cv2.INTER_CUBIC)


def read_check_images(model_file: Path, source: Path | None, value_ranges: ValueRanges) -> list[np.ndarray]:
    """Read up to `CHECK_IMAGE_COUNT` images of the model's domain.

    Args:
        model_file: The model, whose training images are the default where they still exist.
        source: An image, a directory or a glob pattern.
        value_ranges: The model's scaling of samples that are not 8-bit.

    Returns:
        (H, W, 3) arrays, spread evenly over the files. Without `source` there may be none.
    """
    if source is not None:
        paths = [path for path in find_files(source).values() if not is_video(path)]
        if not paths:
            raise UserError(f"There is no still image at {source}.")
    else:
        shots_file = model_file.with_name(SHOTS_FILE)
        records = read_coco_json(shots_file).records if shots_file.is_file() else []
        paths = [record.path for record in records if record.path.is_file()]
    step = max(1, len(paths) // CHECK_IMAGE_COUNT)
    return [read_image(path, value_ranges) for path in paths[::step][:CHECK_IMAGE_COUNT]]


def validate_tracing(pytorch: DetectFunction, graph: DetectFunction, images: Sequence[np.ndarray]) -> None:
    """Raise `UserError` unless the float32 `graph` gives the detections of `pytorch` on most `images`."""
    agreements = []
    for image in images:
        first, second = pytorch(image), graph(image)
        matches = (
            (np.abs(first.boxes[:, None] - second.boxes).max(2, initial=0) < 0.5)
            & np.isclose(first.scores[:, None], second.scores, rtol=0.01)
            & (first.labels[:, None] == second.labels)
        )
        # NMS may break near ties differently.
        match_count = min(matches.any(0).sum(), matches.any(1).sum())
        agreements.append(match_count / max(matches.shape) if max(matches.shape) else 1)
    if np.median(agreements) < MIN_AGREEMENT:
        raise UserError(
            "The ONNX graph gives other detections than PyTorch, so it was not kept. "
            "A module of this model depends on the image size in a way that tracing cannot record."
        )


def validate_precision(
    float32: DetectFunction, reduced: DetectFunction, images: Sequence[np.ndarray], score_thr: float
) -> None:
    """Raise `UserError` unless most boxes above `score_thr` in either graph have a match in the other."""
    is_matched: list[bool] = []
    for image in images:
        first, second = float32(image), reduced(image)
        matches = (
            (pairwise_iou(first.boxes, second.boxes) >= MIN_IOU)
            & (np.abs(first.scores[:, None] - second.scores) <= MAX_SCORE_DIFFERENCE)
            & (first.labels[:, None] == second.labels)
        )
        # The best boxes always count, so that an image without a confident one is still a check.
        cutoff = min([score_thr, *first.scores[:MIN_BOXES_PER_IMAGE]])
        is_matched += [*matches.any(1)[first.scores >= cutoff], *matches.any(0)[second.scores >= cutoff]]
    agreement = np.mean(is_matched or 1)
    summary = f"{agreement:.0%} of {len(is_matched)} boxes in {len(images)} images agree with float32"
    if agreement < MIN_AGREEMENT:
        raise UserError(
            f"Only {summary}, so the graph was not kept. Check on images of the model's classes with "
            "--images, or choose a higher --precision."
        )
    logger.info("%s.", summary)
