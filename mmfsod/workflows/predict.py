"""The `predict` workflow: writes predictions.json, counts.csv, drawings and an optional label export."""

import logging
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import groupby, tee
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from mmfsod.data.class_filter import filter_detections, resolve_classes
from mmfsod.data.formats.writers import LabelWriter, open_label_writer
from mmfsod.data.images import measure_value_ranges
from mmfsod.data.media import Frame, find_files, is_video, iterate_frames
from mmfsod.data.records import Box, Detections, Record
from mmfsod.data.tiles import TileOption, validate_tile_option
from mmfsod.data.video import FrameTiming
from mmfsod.errors import UserError
from mmfsod.evaluation import write_predictions
from mmfsod.evaluation.spreadsheet import open_counts_writer
from mmfsod.inference import visualization
from mmfsod.inference.streaming import Prediction, detect_frames
from mmfsod.inference.visualization import DEFAULT_STYLE, IMAGE_SUFFIX, VIDEO_SUFFIX, DrawingStyle
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.ownership import is_generated_file
from mmfsod.progress import track_progress
from mmfsod.staging import stage_outputs
from mmfsod.storage.filenames import COUNTS_FILE, METRICS_FILE, PREDICTIONS_FILE
from mmfsod.storage.model_file import ModelInfo

logger = logging.getLogger(__name__)


@dataclass
class PredictionSummary:
    """The totals of a run.

    Attributes:
        images: The number of images, pages and video frames.
        boxes: The number of detections.
        unreadable: One error message for each unreadable file.
        class_counts: The number of detections by class name.
        tiling: The number of images by tile size, as a string, with "off" for those resized whole.
    """

    images: int = 0
    boxes: int = 0
    unreadable: list[str] = field(default_factory=list)
    class_counts: Counter[str] = field(default_factory=Counter)
    tiling: Counter[str] = field(default_factory=Counter)


class _FrameResult(NamedTuple):
    record: Record
    detections: Detections
    tile_size: int | None
    drawing_path: Path
    # Only for a video, whose frames are encoded in order. A still image is already saved.
    video_frame: tuple[Image.Image, FrameTiming] | None


def predict_source(
    model: FewShotRCNN,
    info: ModelInfo,
    source: str | Path,
    out: Path,
    score_thr: float,
    labels: str | None,
    *,
    tile: TileOption = "auto",
    style: DrawingStyle | None = DEFAULT_STYLE,
    classes: Collection[str] | None = None,
) -> PredictionSummary:
    """Detect objects in every frame of `source`. The outputs appear together, or not at all.

    Args:
        model: The detector.
        info: Its metadata.
        source: A file, a directory or a glob pattern.
        out: The output directory, which is locked for the run.
        score_thr: The minimum score of a detection.
        labels: The format of the label export, if any.
        tile: See `detect_arrays`.
        style: The style of the drawings, or None for no drawings.
        classes: The names of the classes to report, or None for all.

    Returns:
        The counts of images and boxes, and the messages about unreadable files.
    """
    validate_tile_option(tile)
    class_names = resolve_classes(classes, info.classes)
    files, summary = (
        find_files(source),
        PredictionSummary(class_counts=Counter(dict.fromkeys(class_names, 0))),
    )
    output_names = [PREDICTIONS_FILE, COUNTS_FILE, *([labels] if labels else [])]
    with ExitStack() as stack:
        staging_directory = stack.enter_context(stage_outputs(out, output_names))
        if is_generated_file(out / METRICS_FILE) and (out / PREDICTIONS_FILE).exists():
            raise UserError(f"{out} holds the predictions of an evaluation. Choose another --out.")
        writer: LabelWriter | None = None
        if labels:
            writer = stack.enter_context(open_label_writer(labels, staging_directory / labels, class_names))
        write_counts = stack.enter_context(
            open_counts_writer(staging_directory / COUNTS_FILE, class_names, files)
        )
        value_ranges = measure_value_ranges((p for p in files.values() if not is_video(p)), info.value_ranges)
        drawing_paths: dict[Path | str, Path] = {}
        used_stems: set[str] = set()

        def generate_frames() -> Iterator[Frame]:
            for name, path in track_progress(files.items(), "Predicting"):
                frames = iterate_frames(name, path, value_ranges)
                for frame in track_progress(frames, name) if is_video(path) else frames:
                    if (key := _get_drawing_key(frame)) not in drawing_paths:
                        stem, suffix = (name, VIDEO_SUFFIX) if frame.timing else (frame.name, IMAGE_SUFFIX)
                        file_name = visualization.choose_drawing_name(out, stem, suffix, used_stems)
                        drawing_paths[key] = staging_directory / file_name
                    yield frame

        def draw_prediction(prediction: Prediction) -> _FrameResult:
            drawing_path = drawing_paths[_get_drawing_key(prediction.frame)]
            detections = filter_detections(prediction.detections, info.classes, class_names)
            return _draw_prediction(
                prediction._replace(detections=detections), drawing_path, class_names, style
            )

        def count_results() -> Iterator[_FrameResult]:
            for result in detect_frames(model, info, generate_frames(), score_thr, draw_prediction, tile):
                if isinstance(result, str):
                    logger.error("%s", result)
                    summary.unreadable.append(result)
                    continue
                summary.images += 1
                summary.boxes += len(result.record.boxes)
                summary.class_counts.update(box.label for box in result.record.boxes)
                summary.tiling[str(result.tile_size or "off")] += 1
                counts = np.bincount(result.detections.labels, minlength=len(class_names))
                write_counts(result.record.name, counts.tolist())
                if writer:
                    writer.add(result.record)
                yield result

        # Closed first, so that no thread writes to the staging directory after its removal.
        results = stack.enter_context(closing(_encode_videos(count_results())))
        first, second = tee(results)
        names, detections = map(itemgetter(0), first), map(itemgetter(1), second)
        write_predictions(staging_directory / PREDICTIONS_FILE, names, detections, class_names)
    return summary


def _get_drawing_key(frame: Frame) -> Path | str:
    """Return the key of the frame's drawing. All frames of a video have the same key."""
    return frame.path if frame.timing else frame.name


def _draw_prediction(
    prediction: Prediction, drawing_path: Path, classes: Sequence[str], style: DrawingStyle | None
) -> _FrameResult:
    frame, pixels, detections, tile_size = prediction
    video_frame = None
    if style:
        image = visualization.draw_detections(pixels, detections, classes, 0, style)
        if frame.timing:
            video_frame = image, frame.timing
        else:
            visualization.write_drawing(drawing_path, image)
    rows = zip(detections.labels, detections.boxes.tolist(), strict=True)
    boxes = tuple(Box(classes[label], *box) for label, box in rows)
    # A page or an animation frame is not an image file that a label export could copy.
    base_name = frame.name.rpartition("/")[2]
    path = frame.path if is_video(frame.path) or base_name == frame.path.name else frame.path / base_name
    record = Record(frame.name, path, pixels.shape[1], pixels.shape[0], boxes)
    return _FrameResult(record, detections, tile_size, drawing_path, video_frame)


def _encode_videos(results: Iterable[_FrameResult]) -> Generator[tuple[str, Detections]]:
    """Append each video frame to its drawing, and yield every frame's name and detections."""
    for drawing_path, group in groupby(results, lambda result: result.drawing_path):
        with ExitStack() as stack:
            write_frame = None
            for result in group:
                if result.video_frame:
                    write_frame = write_frame or stack.enter_context(
                        visualization.open_drawing_video(drawing_path)
                    )
                    write_frame(*result.video_frame)
                yield result.record.name, result.detections
