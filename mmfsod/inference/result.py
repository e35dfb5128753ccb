"""The result of `FewShotDetector.predict` for one image."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
from PIL import Image

from mmfsod.data.records import Detections
from mmfsod.errors import UserError
from mmfsod.evaluation.predictions import boxes_to_xywh
from mmfsod.inference.visualization import DrawingStyle, draw_detections

MAX_NOTEBOOK_SIDE = 1280


class DetectionResult(Detections):
    """The detections in one image, best first. It is the tuple `(boxes, scores, labels)`.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2 in the pixels of the upright image.
        scores: (N,) from 0 to 1.
        labels: (N,) indices into `classes`.
        classes: The model's class names.
        image_size: The upright image's (width, height).
    """

    classes: Sequence[str]
    image_size: tuple[int, int]
    _load_pixels: Callable[[], np.ndarray]

    @classmethod
    def from_fields(
        cls,
        fields: Sequence[np.ndarray],
        classes: Sequence[str],
        image_size: tuple[int, int],
        load_pixels: Callable[[], np.ndarray],
    ) -> Self:
        """Build a result from boxes, scores and labels. `load_pixels` returns the image, for `plot`."""
        result = cls(*fields)
        result.classes, result.image_size, result._load_pixels = classes, image_size, load_pixels
        return result

    def _replace(self, **fields: Any) -> Self:
        """NamedTuple's method would drop the attributes."""
        result = super()._replace(**fields)
        vars(result).update(vars(self))
        return result

    __replace__ = _replace

    @property
    def names(self) -> list[str]:
        """The class name of each box."""
        return [self.classes[label] for label in self.labels]

    @property
    def counts(self) -> dict[str, int]:
        """The number of boxes of each class, including the classes without any."""
        return dict.fromkeys(self.classes, 0) | Counter(self.names)

    def plot(
        self, *, captions: bool | None = None, scores: bool = True, line_width: int | None = None
    ) -> Image.Image:
        """Return the image as `mmfsod predict` draws it. The options are those of `DrawingStyle`."""
        return draw_detections(
            self._load_pixels(), self, self.classes, 0, DrawingStyle(captions, scores, line_width)
        )

    def to_dicts(self, file_name: str = "image") -> list[dict[str, Any]]:
        """Return the entries that predictions.json would hold for an image named `file_name`."""
        rows = zip(self.names, boxes_to_xywh(self.boxes), self.scores.tolist(), strict=True)
        return [
            dict(file_name=file_name, category=name, bbox=bbox, score=score) for name, bbox, score in rows
        ]

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, with the names in `data["class_name"]`."""
        if not find_spec("supervision"):
            raise UserError("to_supervision requires the package supervision. Run: pip install supervision")
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            data={"class_name": np.array(self.names, str)},
        )

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.counts.items() if count) or "no box"
        return f"<DetectionResult of a {self.image_size[0]} x {self.image_size[1]} image: {counts}>"

    def _repr_jpeg_(self) -> bytes:
        """Notebooks display this."""
        image, buffer = self.plot(), io.BytesIO()
        image.thumbnail((MAX_NOTEBOOK_SIDE, MAX_NOTEBOOK_SIDE))
        image.save(buffer, "JPEG", quality=90)
        return buffer.getvalue()
