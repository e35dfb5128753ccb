"""Check the installation: versions, ops, device, precision and data."""

import argparse
import platform
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from mmfsod import __version__
from mmfsod.errors import UserError

PINNED_VERSIONS = {"mmengine": "0.10.7", "mmdet": "3.3.0"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-root", type=Path, help="the directory with VOCdevkit/ or coco/ (default: data)"
    )


def run(args: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "versions": _check_versions,
        "ops": _check_ops,
        "device": _describe_device,
        "precision": _describe_precision,
        "data": lambda: _check_data(args.data_root),
    }
    status = 0
    for name, check in checks.items():
        try:
            print(f"ok    {name:<10} {check()}")
        except Exception as error:  # A broken installation may raise anything.
            print(f"FAIL  {name:<10} {error}")
            status = 1
    return status


def _check_versions() -> str:
    versions = {name: version(name) for name in ("torch", "torchvision", "timm", "numpy", *PINNED_VERSIONS)}
    if requirements := [
        f"{name}=={expected}" for name, expected in PINNED_VERSIONS.items() if versions[name] != expected
    ]:
        raise UserError(
            f"mmfsod patches particular versions of the stack. Run: pip install {' '.join(requirements)}"
        )
    versions = {"mmfsod": __version__, "Python": platform.python_version(), **versions}
    return ", ".join(f"{name} {number}" for name, number in versions.items())


def _check_ops() -> str:
    try:
        import torch
        import torchvision  # noqa: F401
    except RuntimeError as error:
        raise UserError(
            f"torchvision does not fit torch ({error}). Install both with one command."
        ) from error
    import mmfsod.models  # noqa: F401
    from mmfsod.compat.distributed import get_local_device
    from mmfsod.ops.nms import grouped_nms
    from mmfsod.ops.roi_align import roi_align

    with get_local_device():
        rois, zeros = torch.tensor([[0.0, 1, 1, 3, 3]] * 2), torch.zeros(2, dtype=torch.long)
        scores, ones = torch.tensor([0.1, 0.9]), torch.ones(1, 1, 4, 4)
    keep_indices, pooled = (
        grouped_nms(rois[:, 1:], scores, zeros, 0.5, 2),
        roi_align([ones], [1], rois, zeros, 2),
    )
    if keep_indices.tolist() != [1] or not torch.allclose(pooled, ones[..., :1, :1]):
        raise UserError("NMS or RoIAlign gives a wrong result. Install torch and torchvision again.")
    return "MMDetection loads; NMS and RoIAlign give the right results"


def _describe_device() -> str:
    import torch

    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    return f"CPU, {torch.get_num_threads()} threads; no GPU is visible"


def _describe_precision() -> str:
    from mmfsod.compat.distributed import get_local_device
    from mmfsod.ops.precision import select_compute_dtype

    auto, amp = (
        str(select_compute_dtype(mode, get_local_device())).removeprefix("torch.") for mode in ("auto", "amp")
    )
    return f"{auto} by default, {amp} with --amp"


def _check_data(root: Path | None) -> str:
    from mmfsod.data.benchmarks import find_benchmark
    from mmfsod.data.validation import validate_images

    benchmark = find_benchmark(root or Path("data"))
    if benchmark is None:
        hint = f"no VOC or COCO in {root or 'data'}. Benchmarks need one: see `mmfsod prepare --help`."
        if root:
            raise UserError(hint)
        return hint
    descriptions = []
    for subset, labels in {"train": benchmark.training_set(), "test": benchmark.test_set()}.items():
        validate_images(labels)
        descriptions.append(f"{benchmark.protocol[subset]}: {len(labels.records)} images")
    return "; ".join(descriptions)
