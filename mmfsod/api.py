"""The Python API: fit, load, predict, evaluate, add classes, export."""

import logging
import os
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, overload

import mmfsod.compat  # noqa: F401  # isort: skip
import numpy as np
import torch

from mmfsod.data.class_filter import resolve_classes
from mmfsod.data.formats import Dataset, load_dataset
from mmfsod.data.in_memory import (
    ImageInput,
    LabeledImage,
    is_image_batch,
    make_image_loader,
    write_labeled_images,
)
from mmfsod.data.records import Detections, LabelSet
from mmfsod.data.tiles import TileOption
from mmfsod.errors import UserError
from mmfsod.inference.onnx_export import export_onnx
from mmfsod.inference.predictor import open_model
from mmfsod.inference.result import DetectionResult
from mmfsod.inference.streaming import resolve_score_threshold
from mmfsod.inference.tiled import detect_arrays
from mmfsod.inference.visualization import DrawingStyle
from mmfsod.storage.model_file import find_model_file, read_model_info
from mmfsod.workflows.evaluate import evaluate_model
from mmfsod.workflows.fit.run import fit_labels, select_training_labels
from mmfsod.workflows.fit.summary import summarize_model_file
from mmfsod.workflows.predict import PredictionSummary, predict_source

type PathLike = str | os.PathLike[str]
type Device = str | torch.device | None

logger = logging.getLogger(__name__)


class FewShotDetector:
    """A trained model on a device. Invalid input raises `mmfsod.errors.UserError`.

    Several threads may call `predict` on one detector. The constructor's arguments are those of `load`.
    """

    def __init__(self, path: PathLike, precision: str = "auto", device: Device = None) -> None:
        self.path = find_model_file(_to_path(path, "path"))
        self.model, self.info = open_model(self.path, precision, device=device)
        # After `fit`: whether its `data` has an evaluation subset that shares no image with the training one.
        self.has_held_out_data = False

    @classmethod
    def load(cls, path: PathLike, precision: str = "auto", device: Device = None) -> FewShotDetector:
        """Load a trained model.

        Args:
            path: A model file or its run directory.
            precision: "auto" (bfloat16 where it is native), "amp" (also float16) or "float32".
            device: Such as "cpu" or "cuda:1". The default is a GPU, if there is one.

        Returns:
            The detector.
        """
        return cls(path, precision, device)

    @property
    def classes(self) -> list[str]:
        """The class names, in label order."""
        return self.info.classes

    @cached_property
    def summary(self) -> str:
        """A description of the training data, with warnings about likely causes of poor results."""
        return summarize_model_file(self.model, self.info, self.path)

    @classmethod
    def fit(
        cls,
        data: PathLike | Iterable[LabeledImage],
        out: PathLike,
        *,
        images: PathLike | None = None,
        part: str | None = None,
        classes: Collection[str] | None = None,
        shots: int | None = None,
        seed: int = 0,
        recipe: PathLike | None = None,
        base: PathLike | None = None,
        add_to: PathLike | None = None,
        overrides: Mapping[str, Any] | None = None,
        resume: bool = False,
        tile: TileOption = "auto",
        device: Device = None,
    ) -> FewShotDetector:
        """Train a detector on labeled images, as `mmfsod fit` does.

        Args:
            data: A dataset's directory or label file, or (image, boxes, class names) for each image. Boxes
                are (N, 4) x1, y1, x2, y2 in pixels, with N names or one name for all.
            out: The run directory.
            images: The image directory, if it is separate from the labels.
            part: The subset to train on. The default is the training subset.
            classes: The classes to learn. The default is all.
            shots: The number of boxes to sample per class. The default is all boxes.
            seed: The seed of that sampling and of training.
            recipe: A recipe's name or a config file.
            base: The base model to start from.
            add_to: A model to which the classes of `data` are added.
            overrides: Config values by dotted key, such as `{"schedule.steps": 100}`.
            resume: Whether to continue the run in `out`.
            tile: The side of a tile in image pixels, "off" for whole images, or "auto".
            device: As in `load`.

        Returns:
            The trained detector.
        """
        out, base = _to_path(out, "out"), _to_optional_path(base, "base")
        add_to = _to_optional_path(add_to, "add_to")
        recipe = None if recipe is None else os.fspath(recipe)
        overrides = {"train_seed": seed, **(overrides or {})}
        with _open_dataset(data, images, add_to) as dataset:
            labels = select_training_labels(dataset, part, shots, seed, classes)
            path = fit_labels(
                labels, out, recipe, base, add_to, overrides, resume, shots, seed, tile=tile, device=device
            )
            detector = cls(path, device=device)
            detector.has_held_out_data = _has_held_out_subset(dataset, labels)
        return detector

    def add_classes(
        self,
        data: PathLike | Iterable[LabeledImage],
        out: PathLike,
        *,
        images: PathLike | None = None,
        classes: Collection[str] | None = None,
        shots: int | None = None,
        seed: int = 0,
        overrides: Mapping[str, Any] | None = None,
    ) -> FewShotDetector:
        """Return a new detector that also has the classes of `data`. The arguments are those of `fit`."""
        options: dict[str, Any] = dict(
            images=images, classes=classes, shots=shots, seed=seed, overrides=overrides
        )
        return self.fit(data, out, add_to=self.path, device=self.model.device, **options)

    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        image: ImageInput,
        score_thr: float | None = None,
        *,
        classes: Collection[str] | None = None,
        tile: TileOption = "auto",
    ) -> DetectionResult: ...

    @overload
    def predict(
        self,
        image: Iterable[ImageInput],
        score_thr: float | None = None,
        *,
        classes: Collection[str] | None = None,
        tile: TileOption = "auto",
    ) -> list[DetectionResult]: ...

    def predict(
        self,
        image: Any,
        score_thr: float | None = None,
        *,
        classes: Collection[str] | None = None,
        tile: TileOption = "auto",
    ) -> DetectionResult | list[DetectionResult]:
        """Detect objects in one image, or in several, which a GPU processes in batches.

        Args:
            image: A path, the bytes of a file, a binary file object, a PIL image, an (H, W[, C]) gray, RGB or
                RGBA array, or a (C, H, W) tensor. Or an iterable of these, or a 4-D array or tensor.
            score_thr: The minimum score. The default is the model's.
            classes: The names of the classes to report. The default is all.
            tile: The side of a tile in image pixels, "off" for whole images, or "auto".

        Returns:
            A result that unpacks as `boxes, scores, labels`, or a list with one for each of several images.
        """
        results = list(self.predict_stream(image, score_thr, classes=classes, tile=tile))
        return results if is_image_batch(image) else results[0]

    def predict_stream(
        self,
        images: Iterable[ImageInput],
        score_thr: float | None = None,
        *,
        classes: Collection[str] | None = None,
        tile: TileOption = "auto",
    ) -> Iterator[DetectionResult]:
        """Return the results of `predict` as an iterator, which reads only a few `images` ahead."""
        threshold, is_batch = self._resolve_threshold(score_thr), is_image_batch(images)
        labels = [self.classes.index(name) for name in resolve_classes(classes, self.classes)]
        pending: deque[tuple[tuple[int, int], Callable[[], np.ndarray]]] = deque()

        def load_images() -> Iterator[np.ndarray]:
            items: Iterable[Any] = images if is_batch else [images]
            for index, image in enumerate(items):
                try:
                    load_pixels = make_image_loader(image, self.info.value_ranges)
                    pixels = load_pixels()
                except UserError as error:
                    raise UserError(f"Image {index}: {error}" if is_batch else str(error)) from error
                pending.append(((pixels.shape[1], pixels.shape[0]), load_pixels))
                yield pixels

        def build_result(detections: Detections) -> DetectionResult:
            keep = (detections.scores >= threshold) & np.isin(detections.labels, labels)
            fields = [field[keep] for field in detections]
            return DetectionResult.from_fields(fields, self.classes, *pending.popleft())

        results = detect_arrays(self.model, self.info, load_images(), tile=tile)
        return (build_result(result.detections) for result in results)

    def annotate(
        self,
        source: PathLike,
        out: PathLike,
        score_thr: float | None = None,
        labels: str | None = None,
        *,
        classes: Collection[str] | None = None,
        tile: TileOption = "auto",
        draw: bool = True,
        **style: Any,
    ) -> PredictionSummary:
        """Write predictions.json, counts and drawings, as `mmfsod predict` does.

        Args:
            source: An image, a video, a directory or a glob pattern.
            out: The output directory.
            score_thr: The minimum score. The default is the model's.
            labels: The format in which the detections are also written as labels, if any.
            classes: As in `predict`.
            tile: As in `predict`.
            draw: Whether to write drawings.
            **style: `captions`, `scores` and `line_width`, as in `DetectionResult.plot`.

        Returns:
            The numbers of `images` and `boxes`, the `class_counts`, and the `unreadable` files.
        """
        source, out, drawing_style = _to_path(source, "source"), _to_path(out, "out"), DrawingStyle(**style)
        options: dict[str, Any] = dict(tile=tile, style=drawing_style if draw else None, classes=classes)
        return predict_source(
            self.model, self.info, source, out, self._resolve_threshold(score_thr), labels, **options
        )

    def evaluate(
        self,
        data: PathLike | Iterable[LabeledImage],
        out: PathLike | None = None,
        *,
        images: PathLike | None = None,
        part: str | None = None,
        classes: Collection[str] | None = None,
        tile: TileOption = "auto",
    ) -> dict[str, Any]:
        """Score the model on labeled images, as `mmfsod eval` does.

        Args:
            data: As in `fit`.
            out: The directory for metrics.json and predictions.json, if they are to be written.
            images: The image directory, if it is separate from the labels.
            part: The subset to score. The default is the evaluation subset.
            classes: The classes to score. The default is all.
            tile: As in `predict`.

        Returns:
            The content of metrics.json.
        """
        out = _to_optional_path(out, "out")
        with _open_dataset(data, images, self.path) as dataset:
            return evaluate_model(self.model, self.info, dataset, part, out, tile=tile, classes=classes)

    def export(
        self,
        out: PathLike | None = None,
        *,
        precision: str = "fp32",
        size: int | tuple[int, int] | None = None,
        images: PathLike | None = None,
    ) -> Path:
        """Write the model as one ONNX file, as `mmfsod export` does.

        Args:
            out: The file, which must not exist. The default is next to the model file.
            precision: "fp32", "fp16" or "int8".
            size: The only (width, height) that the graph accepts, or the side of a square. None accepts any.
            images: The images on which fp16 or int8 is checked. The default is the training images.

        Returns:
            The path of the file.
        """
        out, images = _to_optional_path(out, "out"), _to_optional_path(images, "images")
        return export_onnx(self.path, out, precision, size, images)

    def _resolve_threshold(self, score_thr: Any) -> float:
        if not isinstance(score_thr, Real | None):
            raise UserError(
                f"score_thr is a number, not {type(score_thr).__name__}. Pass several images as a list."
            )
        return resolve_score_threshold(self.info, None if score_thr is None else float(score_thr))


def _has_held_out_subset(dataset: Dataset, training_labels: LabelSet) -> bool:
    with suppress(UserError):
        paths = {record.path for record in dataset.get_evaluation_subset().records}
        return paths.isdisjoint(record.path for record in training_labels.records)
    return False


def _to_path(value: object, parameter: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{parameter} is a path, not {type(value).__name__}.")
    return Path(value)


def _to_optional_path(value: object, parameter: str) -> Path | None:
    return None if value is None else _to_path(value, parameter)


@contextmanager
def _open_dataset(
    data: PathLike | Iterable[LabeledImage], images: PathLike | None, model_path: Path | None
) -> Iterator[Dataset]:
    """Images in memory are written to a temporary directory, which exists until the block ends."""
    if isinstance(data, str | os.PathLike):
        dataset = load_dataset(Path(data), _to_optional_path(images, "images"))
        for problem in dataset.problems:
            logger.warning("%s: %s", data, problem)
        yield dataset
        return
    if images is not None:
        raise UserError("images is the directory of a dataset on disk. Leave it out for data in memory.")
    value_ranges = read_model_info(find_model_file(model_path)).value_ranges if model_path else {}
    with (
        tempfile.TemporaryDirectory(prefix="mmfsod-") as directory,
        _open_dataset(write_labeled_images(Path(directory), data, value_ranges), None, None) as dataset,
    ):
        yield dataset
