"""Time `mmfsod predict` on a directory, excluding start-up, against its backbone's forward passes."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch

from mmfsod import FewShotDetector, keep_freed_memory
from mmfsod.data.images import read_image
from mmfsod.data.training_set import build_inference_example
from speed_jobs import mmfsod_variant
from speed_jobs.rows import Row
from speed_jobs.timing import Timer
from speed_jobs.workload import Workload

CASE, RECIPE, IMAGE_COUNT = "DINOv2-S", "proto_dinov2-s_custom", 16


def run_job(workload: Workload) -> Iterator[Row]:
    model = mmfsod_variant.write_model(workload, workload.load_config(RECIPE))
    directory = Path(tempfile.mkdtemp(dir=workload.temp_dir))
    for index, record in enumerate(islice(cycle(workload.base.records), IMAGE_COUNT)):
        shutil.copyfile(record.path, directory / f"{index}.jpg")
    variants = {
        "baseline": partial(run_backbone, path=model, images=sorted(directory.iterdir())),
        "ours": partial(_predict, path=model, directory=directory),
    }
    yield workload.compare(CASE, variants, unit="an image", reference="its backbone alone")


@torch.inference_mode()
def run_backbone(timer: Timer, path: Path, images: list[Path]) -> None:
    keep_freed_memory()  # As the commands do.
    detector = FewShotDetector.load(path)
    inputs = [build_inference_example(read_image(image), detector.info.test_size).image for image in images]
    with detector.model.autocast():
        timer.repeat(lambda: [detector.model.extract_backbone_maps([image]) for image in inputs], len(inputs))


def _predict(timer: Timer, path: Path, directory: Path) -> None:
    keep_freed_memory()  # As the commands do.
    detector = FewShotDetector.load(path)
    timer.repeat(lambda: detector.annotate(directory, tempfile.mkdtemp(dir=directory.parent)), IMAGE_COUNT)
