"""Running a detector on views of a user's images, with as many proposals as each view needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mmfsod.data.records import Detections
from mmfsod.data.training_set import Example, build_inference_example
from mmfsod.inference.limits import get_limits
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.storage.model_file import ModelInfo

GPU_BATCH_SIZE = 8


class ViewResult(NamedTuple):
    """The detections and the (P, 4) proposals of one view, in its pixels before resizing."""

    detections: Detections
    proposals: np.ndarray


def get_batch_size(device: torch.device) -> int:
    """Return how many views to run at once. A CPU gains nothing from a batch."""
    return 1 if device.type == "cpu" else GPU_BATCH_SIZE


def build_window_example(
    pixels: np.ndarray, window: np.ndarray, tile_size: int, test_size: Mapping[str, Any]
) -> Example:
    """Crop `window` from (H, W, 3) `pixels`, and resize it by the factor that a square tile would get."""
    x1, y1, x2, y2 = window.tolist()
    long_side = max(1, round(max(x2 - x1, y2 - y1) * get_square_side(test_size) / tile_size))
    size = dict(long_side=long_side, multiple=test_size.get("multiple", 1))
    return build_inference_example(pixels[y1:y2, x1:x2], size)


def get_square_side(test_size: Mapping[str, Any]) -> int:
    """Return the side to which `test_size` resizes a square image."""
    return min(test_size["long_side"], test_size.get("short_side") or test_size["long_side"])


def detect_views(model: FewShotRCNN, info: ModelInfo, examples: Sequence[Example]) -> list[ViewResult]:
    """Return each example's result. Only equal shapes are batched, so padding never affects a result."""
    results: dict[int, ViewResult] = {}
    for shape in {example.image.shape for example in examples}:
        indices = [index for index, example in enumerate(examples) if example.image.shape == shape]
        results.update(zip(indices, _detect_batch(model, info, [examples[i] for i in indices]), strict=True))
    return [results[index] for index in range(len(examples))]


@torch.inference_mode()
def _detect_batch(model: FewShotRCNN, info: ModelInfo, examples: Sequence[Example]) -> list[ViewResult]:
    """The backbone runs once. The heads run again for a view whose objects need more proposals."""
    images, samples = zip(*examples, strict=True)
    pending = dict.fromkeys(range(len(examples)), get_limits(info))
    results = {}
    with model.autocast():
        maps = model.extract_feat(images, samples)
        while pending:
            limits = min(pending.values())
            predicted = model.predict(images, samples, maps=maps, **limits._asdict())
            for index in [index for index in pending if pending[index] == limits]:
                instances = predicted[index].pred_instances
                tensors = (
                    instances.bboxes,
                    instances.scores,
                    instances.labels,
                    predicted[index].proposals.bboxes,
                )
                boxes, scores, labels, proposals = (np.array(tensor.cpu().numpy()) for tensor in tensors)
                results[index] = ViewResult(Detections(boxes, scores, labels), proposals)
                pending[index] = get_limits(info, int((scores >= info.score_thr).sum()))
                if pending[index] <= limits:
                    del pending[index]
    return [results[index] for index in range(len(examples))]
