"""PASCAL VOC with the three base/novel splits of Kang et al. (2019)."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mmfsod.data.benchmarks.base import Benchmark
from mmfsod.data.benchmarks.image_lists import find_shot_list, read_stems
from mmfsod.data.formats.voc import read_voc_xml
from mmfsod.data.records import Record
from mmfsod.errors import UserError

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
NOVEL_CLASSES: dict[int | None, tuple[str, ...]] = {
    1: ("bird", "bus", "cow", "motorbike", "sofa"),
    2: ("aeroplane", "bottle", "cow", "horse", "sofa"),
    3: ("boat", "cat", "motorbike", "sheep", "sofa"),
    None: (),
}
HOLDOUT_STRIDE = 5


def find_devkit(root: Path) -> Path | None:
    """Return the directory that contains VOC2007/: `root`/VOCdevkit, `root`, or None."""
    return next((path for path in (root / "VOCdevkit", root) if (path / "VOC2007").is_dir()), None)


def has_voc_classes(devkit: Path) -> bool:
    """Whether the annotations in `devkit` use all 20 VOC classes before any other class."""
    seen: set[str] = set()
    for xml_path in sorted(devkit.glob("VOC20*/Annotations/[!.]*.xml")):
        seen.update(box.label for box in read_voc_xml(xml_path)[2])
        if len(seen) >= len(VOC_CLASSES) or not seen.issubset(VOC_CLASSES):
            break
    return seen == set(VOC_CLASSES)


class VocBenchmark(Benchmark):
    """The PASCAL VOC few-shot benchmark.

    Args:
        root: The data root or its VOCdevkit directory.
        years: The years to train on: 2007, or 2007 and 2012.
        split: 1, 2 or 3, or None to make every class a base class.
        holdout: Test on every fifth image of VOC 2007 trainval, and exclude these from training.
    """

    name = "voc"
    metric = "voc07"

    def __init__(
        self,
        root: str | Path = "data",
        years: Sequence[int] | int = (2007, 2012),
        split: int | None = 1,
        holdout: bool = False,
    ) -> None:
        year_names = {str(year) for year in (years if isinstance(years, list | tuple) else [years])}
        if year_names not in ({"2007"}, {"2007", "2012"}):
            raise UserError(f"VOC trains on --years 2007 2012, or on --years 2007; not on {years}.")
        if split not in list(NOVEL_CLASSES):
            raise UserError(f"VOC has no split {split!r}. Choose --split 1, 2 or 3.")
        self.root = Path(root).expanduser()
        self.years = sorted(map(int, year_names))
        self.split = split
        self.holdout = holdout

    @property
    def base_classes(self) -> tuple[str, ...]:
        return tuple(name for name in VOC_CLASSES if name not in self.novel_classes)

    @property
    def novel_classes(self) -> tuple[str, ...]:
        return NOVEL_CLASSES[self.split]

    def _get_protocol(self) -> dict[str, Any]:
        train = " + ".join(f"VOC{year} trainval" for year in self.years)
        return {
            "benchmark": self.name,
            "years": self.years,
            "train": f"{train}, less the held-out slice" if self.holdout else train,
            "test": "held-out fifth of VOC2007 trainval" if self.holdout else "VOC2007 test",
            "metric": self.metric,
        }

    def _read_training(self) -> list[Record]:
        if 2012 in self.years:
            self._require_voc12("Or train on VOC 2007 alone, with --years 2007.")
        held_out = set(self._read_test_ids() if self.holdout else ())
        ids = [image_id for year in self.years for image_id in self._read_ids(year, "trainval")]
        return [self._read_record(image_id) for image_id in ids if image_id not in held_out]

    def _read_test(self) -> list[Record]:
        return [self._read_record(image_id) for image_id in self._read_test_ids()]

    def _read_validation(self) -> list[Record]:
        # With `holdout`, the first fifth is the test set.
        ids = self._read_ids(2007, "trainval")[int(bool(self.holdout)) :: HOLDOUT_STRIDE]
        return [self._read_record(image_id) for image_id in ids]

    def _describe_validation(self) -> str:
        return f"{'second ' if self.holdout else ''}held-out fifth of VOC2007 trainval"

    def _read_lists(self, k: int, directory: Path | None) -> dict[str, list[Record]]:
        root = self.root.absolute().parent if self._devkit == self.root else self.root
        official = [root / "vocsplit", self._devkit / "vocsplit", root / "few_shot_ann" / "voc"]
        listed = {}
        for label in self.classes:
            path = find_shot_list(k, directory, official, [f"box_{k}shot_{label}_train.txt"])
            ids = read_stems(path)
            if any(_parse_year(image_id) == 2012 for image_id in ids):
                if 2012 not in self.years:
                    raise UserError(
                        f"{path} names VOC 2012 images, which --years 2007 excludes. "
                        "Sample shots from VOC 2007 instead, with --seed N (--seeds for a benchmark)."
                    )
                self._require_voc12("Or sample shots from VOC 2007 alone, with --years 2007 and --seed N.")
            listed[label] = [self._read_record(image_id) for image_id in ids]
        return listed

    def _find_test_images(self, records: Iterable[Record]) -> list[str]:
        # The test set is a separate download, which training does not need.
        ids = self._read_ids(2007, "test") if self._get_list_path(2007, "test").is_file() else []
        test_ids = {*ids, *(self._read_test_ids() if self.holdout else ())}
        return [record.name for record in records if record.path.stem in test_ids]

    @cached_property
    def _devkit(self) -> Path:
        if devkit := find_devkit(self.root):
            return devkit
        raise UserError(
            f"No VOCdevkit/VOC2007 in {self.root}. Pass the parent directory of VOCdevkit as --data-root, "
            "or fetch it with `mmfsod prepare voc`."
        )

    def _require_voc12(self, hint: str) -> None:
        if not (self._devkit / "VOC2012").is_dir():
            raise UserError(f"{self._devkit} has no VOC2012. Fetch it with `mmfsod prepare voc`. {hint}")

    def _get_list_path(self, year: int, subset: str) -> Path:
        return self._devkit / f"VOC{year}" / "ImageSets" / "Main" / f"{subset}.txt"

    def _read_ids(self, year: int, subset: str) -> list[str]:
        path = self._get_list_path(year, subset)
        if not (path.is_file() and (ids := read_stems(path))):
            raise UserError(f"{path} is missing or empty. Fetch it with `mmfsod prepare voc`.")
        return sorted(ids)

    def _read_test_ids(self) -> list[str]:
        ids = self._read_ids(2007, "trainval" if self.holdout else "test")
        return ids[::HOLDOUT_STRIDE] if self.holdout else ids

    def _read_record(self, image_id: str) -> Record:
        directory = self._devkit / f"VOC{_parse_year(image_id)}"
        xml_path = directory / "Annotations" / f"{image_id}.xml"
        if not xml_path.is_file():
            raise UserError(f"{xml_path} is listed but missing. Restore it from VOC's archive.")
        width, height, boxes = read_voc_xml(xml_path)
        if unknown := [box.label for box in boxes if box.label not in VOC_CLASSES]:
            raise UserError(
                f"{xml_path} has {unknown[0]!r}, which is not a PASCAL VOC class. "
                "For a custom data set, use `mmfsod fit` or a config with benchmark='custom'."
            )
        name = f"{image_id}.jpg"
        return Record(name, directory / "JPEGImages" / name, width, height, boxes)


def _parse_year(image_id: str) -> int:
    """VOC 2007 ids have the form 000001, and VOC 2012 ids the form 2008_000001."""
    return 2012 if "_" in image_id else 2007
