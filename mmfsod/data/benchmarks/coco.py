"""COCO with the 20 VOC classes as novel classes, tested on the few-shot benchmark's 5,000 images.

COCO 2014 and 2017 have the same images under the same ids, so images are identified by id.
"""

import logging
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from mmfsod.data.benchmarks.base import Benchmark
from mmfsod.data.benchmarks.image_lists import find_shot_list, read_stems
from mmfsod.data.benchmarks.voc import VOC_CLASSES
from mmfsod.data.formats.coco import read_coco_json
from mmfsod.data.records import Record
from mmfsod.data.shots import has_area
from mmfsod.errors import UserError

logger = logging.getLogger(__name__)

COCO_CLASSES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow",
    "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee",
    "skis", "snowboard", "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard",
    "tennis racket", "bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple",
    "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch",
    "potted plant", "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard",
    "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
VOC_SPELLINGS = {name: name for name in COCO_CLASSES} | {
    "airplane": "aeroplane",
    "motorcycle": "motorbike",
    "couch": "sofa",
    "potted plant": "pottedplant",
    "dining table": "diningtable",
    "tv": "tvmonitor",
}
NOVEL_CLASSES = tuple(name for name in COCO_CLASSES if VOC_SPELLINGS[name] in VOC_CLASSES)
TEST_IMAGE_COUNT = 5000

# The paths that TFA, mmfewshot and Darknet use.
TRAINING_LABELS = ("cocosplit/datasplit/trainvalno5k.json", "few_shot_ann/coco/annotations/train.json")
TEST_LABELS = ("cocosplit/datasplit/5k.json", "few_shot_ann/coco/annotations/val.json")
TEST_LISTS = ("5k.txt", "5k.part")
IMAGE_DIRECTORIES = ("trainval2014", "train2014", "val2014", "train2017", "val2017")
IMAGE_ID_PATTERN = re.compile(r"(\d+)(\.\w+)?$")


class CocoBenchmark(Benchmark):
    """The COCO few-shot benchmark. `root` is the data root or its `coco` directory."""

    name = "coco"
    metric = "coco"
    validation_stride = 50

    def __init__(self, root: str | Path = "data") -> None:
        self.root = Path(root).expanduser()

    @property
    def base_classes(self) -> tuple[str, ...]:
        return tuple(name for name in COCO_CLASSES if name not in NOVEL_CLASSES)

    @property
    def novel_classes(self) -> tuple[str, ...]:
        return NOVEL_CLASSES

    def _get_protocol(self) -> dict[str, Any]:
        return dict(benchmark="coco", train="COCO trainvalno5k", test="COCO few-shot 5k", metric=self.metric)

    def find_test_file(self) -> Path | None:
        """Return the label file or image list that defines the test set, if there is one."""
        return self._find_file(*TEST_LABELS, *TEST_LISTS)

    def _read_training(self) -> list[Record]:
        # A few of COCO's boxes have no height, and cannot be regression targets.
        return [r._replace(boxes=tuple(filter(has_area, r.boxes))) for r in self._training_by_id.values()]

    def _read_test(self) -> list[Record]:
        return list(self._test_by_id.values())

    def _read_lists(self, k: int, directory: Path | None) -> dict[str, list[Record]]:
        official = [root / name for root in self._search_roots for name in ("cocosplit", "few_shot_ann/coco")]
        listed = {}
        for label in self.classes:
            names = [
                f"full_box_{k}shot_{spelling}_trainval{suffix}"
                for suffix in (".json", ".txt")
                for spelling in (label, VOC_SPELLINGS[label])
            ]
            path = find_shot_list(k, directory, official, names)
            if path.suffix == ".json":
                listed[label] = list(self._read_labels(path).values())
            else:
                listed[label] = _read_listed_records(path, self._training_by_id, self._test_by_id)
        return listed

    def _find_test_images(self, records: Iterable[Record]) -> list[str]:
        return [record.name for record in records if _parse_image_id(record.name) in self._test_by_id]

    @cached_property
    def _training_by_id(self) -> dict[int, Record]:
        if path := self._find_file(*TRAINING_LABELS):
            return self._read_labels(path)
        return {i: record for i, record in self._all_records.items() if i not in self._test_by_id}

    @cached_property
    def _test_by_id(self) -> dict[int, Record]:
        path = self.find_test_file()
        if path is None:
            raise UserError(
                f"No {TEST_LABELS[0]} in {self.root}: it defines the benchmark's test set, which is not "
                "val2017. Check --data-root, or fetch it with `mmfsod prepare coco`."
            )
        if path.suffix == ".json":
            records = self._read_labels(path)
        else:
            records = {_parse_image_id(r.name): r for r in _read_listed_records(path, self._all_records)}
        if len(records) != TEST_IMAGE_COUNT:
            logger.warning("%s has %d images; the benchmark has %d.", path, len(records), TEST_IMAGE_COUNT)
        return records

    @cached_property
    def _all_records(self) -> dict[int, Record]:
        for year in (2014, 2017):
            train, val = (self._find_file(f"annotations/instances_{s}{year}.json") for s in ("train", "val"))
            if train and val:
                return dict(sorted((self._read_labels(train) | self._read_labels(val)).items()))
        raise UserError(
            f"{self.root} has neither {TRAINING_LABELS[0]} nor COCO's train and val annotations. "
            "Fetch the labels with `mmfsod prepare coco`."
        )

    @cached_property
    def _search_roots(self) -> list[Path]:
        """The `coco` directory, followed by the data root."""
        if (self.root / "coco").is_dir():
            return [self.root / "coco", self.root]
        is_coco_directory = any((self.root / name).is_dir() for name in (*IMAGE_DIRECTORIES, "images"))
        return [self.root, self.root.absolute().parent] if is_coco_directory else [self.root]

    @cached_property
    def _image_paths(self) -> dict[int, Path]:
        coco = self._search_roots[0]
        directories = [parent / name for parent in (coco, coco / "images") for name in IMAGE_DIRECTORIES]
        images = (path for directory in reversed(directories) for path in directory.glob("[!.]*[0-9].jpg"))
        return {_parse_image_id(path.name): path for path in images}

    def _find_file(self, *names: str) -> Path | None:
        paths = (root / name for name in names for root in self._search_roots)
        return next((path for path in paths if path.is_file()), None)

    def _read_labels(self, path: Path) -> dict[int, Record]:
        labels = read_coco_json(path)
        if unknown := [name for name in labels.classes if name not in COCO_CLASSES]:
            raise UserError(f"{path} has the non-COCO class {unknown[0]!r}. Restore the published file.")
        records = {}
        for record in labels.records:
            image_id, name = _parse_image_id(record.name), record.name.rpartition("/")[2]
            image = self._image_paths.get(image_id) or self._search_roots[0] / IMAGE_DIRECTORIES[0] / name
            records[image_id] = record._replace(name=name, path=image)
        return dict(sorted(records.items()))


def _parse_image_id(name: str) -> int:
    """Return 42 for both COCO_val2014_000000000042.jpg and 000000000042.jpg."""
    if match := IMAGE_ID_PATTERN.search(name[-32:]):
        return int(match[1])
    raise UserError(f"{name!r} does not name a COCO image. For a custom data set, use benchmark='custom'.")


def _read_listed_records(image_list: Path, *sources: dict[int, Record]) -> list[Record]:
    records = []
    for stem in read_stems(image_list):
        image_id = _parse_image_id(stem)
        record = next((source[image_id] for source in sources if image_id in source), None)
        if record is None:
            raise UserError(f"{stem} of {image_list} is not in the labels. Use COCO's complete label files.")
        records.append(record)
    return records
