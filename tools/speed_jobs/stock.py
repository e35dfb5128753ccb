"""The baseline variant: stock MMDetection's runner, dataset, transforms and default settings."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmcv.transforms import Compose
from mmdet.apis import inference_detector
from mmengine.config import Config
from mmengine.runner import Runner

from mmfsod.config.schema import RunConfig
from mmfsod.data.formats.coco import write_coco_json
from mmfsod.data.records import LabelSet
from mmfsod.engine.initialization import initialize_model
from mmfsod.storage.model_file import load_model
from speed_jobs.stock_model import STOCK_CONFIGS, build_stock_detector
from speed_jobs.timing import Timer, TimerHook
from speed_jobs.workload import BATCH_SIZE, Workload

DATA_CONFIG = STOCK_CONFIGS / "datasets" / "coco_detection.py"


def train(timer: Timer, workload: Workload, cfg: RunConfig, labels: LabelSet, dtype: torch.dtype) -> None:
    directory, hook = Path(tempfile.mkdtemp(dir=workload.temp_dir)), TimerHook(timer, workload.repeats)
    write_coco_json(directory / "labels.json", labels)
    dataloader = Config.fromfile(DATA_CONFIG).train_dataloader
    dataloader.update(batch_size=BATCH_SIZE, sampler=dict(type="InfiniteSampler"))
    dataloader.dataset.update(data_root=None, ann_file=str(directory / "labels.json"))
    dataloader.dataset.update(metainfo=dict(classes=labels.classes))
    dataloader.dataset.data_prefix.img = str(labels.records[0].path.parent)
    resize = next(step for step in dataloader.dataset.pipeline if step.type == "Resize")
    resize.scale = 1333, workload.short_side

    model = build_stock_detector(initialize_model(cfg, labels.classes, None)[0], cfg.model)
    optimizer = {key: value for key, value in cfg.optim_wrapper["optimizer"].items() if key != "fused"}
    runtime = Config.fromfile(STOCK_CONFIGS / "default_runtime.py")
    runtime.default_hooks.checkpoint = None
    runner = Runner(
        _enable_autocast(model, workload.device, dtype),
        str(directory),
        train_dataloader=dataloader,
        train_cfg=dict(by_epoch=False, max_iters=hook.total_steps),
        optim_wrapper=dict(optimizer=optimizer),
        default_hooks=runtime.default_hooks,
        custom_hooks=[hook],
        env_cfg=runtime.env_cfg,
        log_processor=dict(by_epoch=False),
        log_level="ERROR",
        default_scope="mmdet",
    )
    runner.train()


def infer(timer: Timer, workload: Workload, path: Path, images: Sequence[Path], dtype: torch.dtype) -> int:
    (source_model, info), device = load_model(path), workload.device
    model = _enable_autocast(build_stock_detector(source_model, info.model).to(device).eval(), device, dtype)
    del source_model
    model.cfg = Config.fromfile(DATA_CONFIG)
    pipeline = Compose([step for step in model.cfg.test_pipeline if step.type != "LoadAnnotations"])

    def count_detections() -> int:
        return sum(len(inference_detector(model, str(i), pipeline).pred_instances.cpu()) for i in images)

    return timer.repeat(count_detections, len(images))


def _enable_autocast(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Wrap `forward` in autocast. `AmpOptimWrapper` does not support CPUs and would add loss scaling."""
    if dtype != torch.float32:
        model.forward = torch.autocast(device.type, dtype)(model.forward)
    return model
