"""Time a backbone's forward pass against large matrix products with the same FLOP count."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mmfsod.data.images import read_image
from mmfsod.data.training_set import build_inference_example
from mmfsod.ops.precision import select_compute_dtype
from mmfsod.storage.model_file import load_model
from speed_jobs import mmfsod_variant
from speed_jobs.predict_directory import CASE, RECIPE, run_backbone
from speed_jobs.rows import Row
from speed_jobs.timing import Timer
from speed_jobs.workload import Workload

MATRIX_SIZE, PRODUCT_COUNT = {"cpu": 2048, "cuda": 8192}, 16


def run_job(workload: Workload) -> Iterator[Row]:
    model = mmfsod_variant.write_model(workload, workload.load_config(RECIPE))
    images = [record.path for record in workload.base.records]
    detector, info = load_model(model)
    size = build_inference_example(read_image(images[0]), info.test_size).image.shape[1:]
    flop_count = count_flops(detector.backbone, *size)
    variants = {
        "baseline": partial(_multiply_matrices, device=workload.device, flop_count=flop_count),
        "ours": partial(run_backbone, path=model, images=images),
    }
    row = workload.compare(CASE, variants, unit="an image", gflop=flop_count / 1e9)
    yield row | {"reference": f"matrix products at {row['gflop'] / row['baseline_s']:,.0f} GFLOP/s"}


@torch.no_grad()
def count_flops(backbone: nn.Module, height: int, width: int) -> int:
    """Count the FLOPs of one forward pass. Moves `backbone` to the meta device.

    On that device attention decomposes into matrix products; the counter misses fused attention kernels.
    """
    with FlopCounterMode(display=False) as counter:
        backbone.to("meta").requires_grad_(False)(torch.empty(1, 3, height, width, device="meta"))
    return counter.get_total_flops()


def _multiply_matrices(timer: Timer, device: torch.device, flop_count: int) -> None:
    size = MATRIX_SIZE[device.type]
    dtype = select_compute_dtype("auto", device)
    first, second, product = torch.randn(3, size, size, device=device).to(dtype)
    pass_count = PRODUCT_COUNT * 2 * size**3 / flop_count
    timer.repeat(lambda: [torch.mm(first, second, out=product) for _ in range(PRODUCT_COUNT)], pass_count)
