"""Few-shot benchmarks: VOC, COCO, or a base/novel split of a custom data set."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mmfsod.config.values import suggest_key
from mmfsod.data.benchmarks.base import Benchmark
from mmfsod.data.benchmarks.coco import CocoBenchmark
from mmfsod.data.benchmarks.custom import CustomBenchmark
from mmfsod.data.benchmarks.voc import VocBenchmark, find_devkit, has_voc_classes
from mmfsod.errors import UserError

__all__ = ["Benchmark", "find_benchmark", "load_benchmark"]

BENCHMARKS: dict[str, Callable[..., Benchmark]] = {
    "voc": VocBenchmark,
    "coco": CocoBenchmark,
    "custom": CustomBenchmark,
}


def load_benchmark(spec: Mapping[str, Any] | None) -> Benchmark:
    """Create the benchmark that a config's `data` section describes, without reading any file.

    Args:
        spec: The key `benchmark`, and the keyword arguments of that benchmark's class.
    """
    options = dict(spec or {})
    name = options.pop("benchmark", None)
    if name is None and (matches := difflib.get_close_matches("benchmark", options, n=1)):
        raise UserError(f"Unknown config key data.{matches[0]}. Did you mean 'benchmark'?")
    if name not in list(BENCHMARKS):
        raise UserError(f"data.benchmark must be one of {', '.join(BENCHMARKS)}; not {name!r}.")
    parameters = inspect.signature(BENCHMARKS[name]).parameters
    if unknown := [key for key in options if key not in parameters]:
        raise UserError(
            f"The {name} benchmark has no data.{unknown[0]}. {suggest_key(unknown[0], parameters)}"
        )
    if missing := [key for key, p in parameters.items() if p.default is p.empty and key not in options]:
        raise UserError(f"The {name} benchmark needs data.{missing[0]}. Add it to the config.")
    return BENCHMARKS[name](**options)


def find_benchmark(directory: Path) -> Benchmark | None:
    """Return the VOC or COCO benchmark in `directory`, or None for other data, even in VOC's layout."""
    devkit = find_devkit(directory)
    if devkit and has_voc_classes(devkit):
        return VocBenchmark(directory, (2007, 2012) if (devkit / "VOC2012").is_dir() else 2007, split=None)
    coco = CocoBenchmark(directory)
    return coco if coco.find_test_file() else None
