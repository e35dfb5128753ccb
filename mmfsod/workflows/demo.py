"""The whole pipeline on generated scenes: both stages, the test, drawings and the report."""

from pathlib import Path
from typing import Any

from mmfsod.analysis.report import write_report
from mmfsod.config.loader import load_config
from mmfsod.data.benchmarks import load_benchmark
from mmfsod.data.synthetic import write_scenes
from mmfsod.engine.train import train
from mmfsod.errors import UserError
from mmfsod.inference.visualization import save_drawings
from mmfsod.ownership import validate_replaceable
from mmfsod.staging import lock_directory
from mmfsod.storage.filenames import (
    CONFIG_FILE,
    LOG_FILE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    REPORT_FILE,
    SHOTS_FILE,
)
from mmfsod.workflows.test import score_models

RECIPE = "htrpn-pdc_r18_shapes"
DRAWING_DIRECTORY, DRAWING_COUNT = "pictures", 12


def run_demo(out: Path, train_seed: int = 0) -> dict[str, Any]:
    """Run or resume the demo in `out`, which becomes the fine-tuning run's directory. Return its metrics."""
    # Checked first, so that nothing is written into another run's directory.
    if (out / CONFIG_FILE).exists() and not (out / "data" / "scenes").is_dir():
        raise UserError(f"{out} holds a {CONFIG_FILE} that is not the demo's. Choose another --out.")
    with lock_directory(out):
        validate_replaceable(out, [SHOTS_FILE, LOG_FILE, METRICS_FILE, PREDICTIONS_FILE, REPORT_FILE])
        write_scenes(out / "data" / "scenes")
        overrides = {"data.root": out / "data", "train_seed": train_seed}
        base_cfg = load_config(f"{RECIPE}_base", overrides | {"work_dir": out / "base"})
        benchmark = load_benchmark(base_cfg.data)
        base_model = train(base_cfg, benchmark, resume=True)
        cfg = load_config(RECIPE, overrides | {"work_dir": out, "base_model": base_model})
        ((info, metrics, detections),) = score_models(
            [train(cfg, benchmark, resume=True)], cfg, benchmark, [out]
        )
        records, detections = benchmark.test_set().records[:DRAWING_COUNT], detections[:DRAWING_COUNT]
        save_drawings(out / DRAWING_DIRECTORY, records, detections, info.classes, info.score_thr)
        write_report(out)
    return metrics
