"""Inference on a stream of frames with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from mmfsod.data.media import Frame
from mmfsod.data.records import Detections
from mmfsod.data.tiles import TileOption
from mmfsod.errors import UserError
from mmfsod.inference.prefetch import prefetch_map
from mmfsod.inference.tiled import MAX_BATCH_BYTES, detect_arrays
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.storage.model_file import ModelInfo


class Prediction(NamedTuple):
    """A frame, its (H, W, 3) RGB pixels, its detections, and its tile size if it was tiled."""

    frame: Frame
    pixels: np.ndarray
    detections: Detections
    tile_size: int | None


def resolve_score_threshold(info: ModelInfo, score_thr: float | None) -> float:
    """Return `score_thr`, validated, or the model's default threshold if it is None."""
    if score_thr is not None and not 0 <= score_thr <= 1:
        raise UserError(f"The score threshold is {score_thr}; it must be from 0 to 1.")
    return info.score_thr if score_thr is None else score_thr


def filter_by_score(detections: Detections, score_thr: float) -> Detections:
    """Return the detections that score at least `score_thr`."""
    return Detections(*(field[detections.scores >= score_thr] for field in detections))


def detect_frames[Result](
    model: FewShotRCNN,
    info: ModelInfo,
    frames: Iterable[Frame],
    score_thr: float,
    postprocess: Callable[[Prediction], Result],
    tile: TileOption = "auto",
) -> Iterator[Result | str]:
    """Decode, detect and postprocess in overlapping threads, within a fixed memory budget.

    Args:
        model: The detector.
        info: Its metadata.
        frames: The input, of any length.
        score_thr: The minimum score of a detection.
        postprocess: Called in a worker thread. Its result should not keep the pixels of a large image.
        tile: See `detect_arrays`.

    Yields:
        For each frame in order, the result of `postprocess`, or the error message if it is unreadable.
    """

    def load_frame(frame: Frame) -> tuple[Frame, np.ndarray] | str:
        try:
            return frame, frame.read()
        except UserError as error:
            return str(error)

    def predict_frames(loaded_frames: Iterable[tuple[Frame, np.ndarray] | str]) -> Iterator[Prediction | str]:
        pending: deque[tuple[Frame, np.ndarray] | str] = deque()

        def queue_frames() -> Iterator[np.ndarray]:
            for loaded in loaded_frames:
                pending.append(loaded)
                if not isinstance(loaded, str):
                    yield loaded[1]

        for detections, _, tile_size in detect_arrays(model, info, queue_frames(), tile=tile):
            while isinstance(loaded := pending.popleft(), str):
                yield loaded
            yield Prediction(*loaded, filter_by_score(detections, score_thr), tile_size)
        yield from map(str, pending)  # Only the errors after the last readable frame remain.

    def finish_frame(prediction: Prediction | str) -> Result | str:
        return prediction if isinstance(prediction, str) else postprocess(prediction)

    for is_large, group in groupby(frames, lambda frame: 3 * frame.pixel_count > MAX_BATCH_BYTES):
        if is_large:
            for frame in group:
                yield from map(finish_frame, predict_frames([load_frame(frame)]))
        else:
            yield from prefetch_map(finish_frame, predict_frames(prefetch_map(load_frame, group)))
