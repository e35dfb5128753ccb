"""The images, networks and iteration counts that all variants share."""

import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmfsod.compat.distributed import get_local_device
from mmfsod.config.loader import load_config
from mmfsod.config.schema import RunConfig
from mmfsod.data.benchmarks.voc import VocBenchmark
from mmfsod.data.records import LabelSet
from mmfsod.errors import UserError
from mmfsod.ops.precision import select_compute_dtype
from speed_jobs.rows import Row, make_row
from speed_jobs.timing import Timing, Variant, time_variants

# The most common size in VOC. A single size gives all steps the same cost.
IMAGE_SIZE, IMAGE_COUNT, BATCH_SIZE, SHOTS = (500, 375), 8, 2, 2
NETWORKS = {"ResNet-50": "tfa_r101_voc_base", "ViT-S": "imted_vit-s_voc_base"}
RESNET_50 = {"model.backbone.depth": 50, "model.backbone.pretrained": "timm/resnet50.a1_in1k"}
# A GPU needs many steps per round for the time to exceed the measurement noise.
GPU_REPEATS = 24


@dataclass(frozen=True)
class Workload:
    base: LabelSet
    shots: LabelSet
    temp_dir: Path
    device: torch.device
    rounds: int
    short_side: int  # Of training images. The recipes sample it from 480 to 800.
    random_weights: bool

    @classmethod
    def prepare(cls, root: Path, temp_dir: Path, quick: bool, random_weights: bool) -> Workload:
        voc = VocBenchmark(root, years=2007)
        base, shots = map(_filter_by_size, (voc.base_training_set(), voc.shots(SHOTS, seed=0)))
        rounds, short_side = (2, 480) if quick else (5, 640)
        return cls(base, shots, temp_dir, get_local_device(), rounds, short_side, random_weights)

    @property
    def repeats(self) -> int:
        """The number of steps or images per round."""
        return GPU_REPEATS if self.device.type == "cuda" else 1

    def make_stock_variants(self, function: Callable[..., Any], **kwargs: Any) -> dict[str, Variant]:
        """Bind `function` to this workload, `kwargs` and each `dtype`: float32, and AMP's if any."""
        amp = select_compute_dtype("amp", self.device)
        dtypes = {"baseline": torch.float32} | ({} if amp == torch.float32 else {"baseline_amp": amp})
        return {
            name: partial(function, workload=self, dtype=dtype, **kwargs) for name, dtype in dtypes.items()
        }

    def load_config(self, recipe: str, overrides: Mapping[str, Any] | None = None) -> RunConfig:
        """Load `recipe` with one scale, ResNet-50 instead of ResNet-101, and lr=0 so that weights stay
        equal.
        """
        resize = dict(type="ResizeTo", long_side=1333, short_side=self.short_side)
        return load_config(recipe, overrides).replace(
            (RESNET_50 if "_r101_" in recipe else {})
            | ({"model.backbone.pretrained": None} if self.random_weights else {})
            | {
                "optim_wrapper.optimizer.lr": 0.0,
                "train_pipeline": [resize, dict(type="RandomFlip", prob=0.5)],
            }
        )

    def compare(self, case: str, variants: Mapping[str, Variant], **fields: Any) -> Row:
        return self.make_row(case, time_variants(variants, self.rounds), **fields)

    def make_row(self, case: str, timings: Mapping[str, Timing], **fields: Any) -> Row:
        environment = {
            "device": self.device.type,
            "hardware": torch.cuda.get_device_name() if self.device.type == "cuda" else _describe_cpu(),
            "torch": str(torch.__version__),
            "precision": str(select_compute_dtype("auto", self.device)).removeprefix("torch."),
            "weights": "random" if self.random_weights else "pretrained backbone",
        }
        return make_row(case, timings, **environment | fields)


def _filter_by_size(labels: LabelSet) -> LabelSet:
    records = [record for record in labels.records if (record.width, record.height) == IMAGE_SIZE]
    if len(records) < IMAGE_COUNT:
        raise UserError(f"The data needs at least {IMAGE_COUNT} training images of size {IMAGE_SIZE}.")
    return LabelSet(labels.classes, records[:IMAGE_COUNT])


def _describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{match[1] if match else platform.machine()}, {torch.get_num_threads()} threads"
