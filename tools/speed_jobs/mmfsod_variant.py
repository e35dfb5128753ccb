"""The mmfsod variant of the timing comparisons."""

import tempfile
from pathlib import Path

import torch

from mmfsod import keep_freed_memory
from mmfsod.config.schema import RunConfig
from mmfsod.data.images import read_image
from mmfsod.data.records import LabelSet
from mmfsod.data.training_set import TrainingSet, build_inference_example
from mmfsod.engine.hooks.calibration import fit_prototypes
from mmfsod.engine.initialization import initialize_model
from mmfsod.engine.runner import FewShotRunner
from mmfsod.inference.predictor import move_model_to_device
from mmfsod.storage.filenames import MODEL_FILE
from mmfsod.storage.model_file import save_model
from speed_jobs.timing import Timer, TimerHook
from speed_jobs.workload import BATCH_SIZE, Workload

# Number of (proposal, class) pairs that reach the final NMS.
NMS_INPUT_COUNT = 300


def train(timer: Timer, workload: Workload, cfg: RunConfig, labels: LabelSet, steps: int) -> None:
    keep_freed_memory()  # As the commands do.
    hook = TimerHook(timer, steps)
    overrides = {
        "work_dir": tempfile.mkdtemp(dir=workload.temp_dir),
        "batch.total": BATCH_SIZE,
        "batch.per_device": BATCH_SIZE,
        "schedule.steps": hook.total_steps,
        "checkpoint_every": hook.total_steps + 1,  # The baseline writes no checkpoint either.
    }
    cfg = cfg.replace(overrides)
    model, _ = initialize_model(cfg, labels.classes, None)
    move_model_to_device(model, cfg.precision, cfg.feature_cache, cfg.roi_cache)
    runner = FewShotRunner(cfg, model, TrainingSet(labels, cfg.train_pipeline))
    runner.register_hook(hook)
    runner.train()


@torch.no_grad()
def write_model(workload: Workload, cfg: RunConfig) -> Path:
    """Write a model with untrained heads, whose threshold passes `NMS_INPUT_COUNT` boxes of the first
    image.

    Otherwise an untrained classifier passes nearly every box, and NMS dominates the time.
    """
    model, info = initialize_model(cfg, workload.base.classes, None)
    model.eval().move_to_device(workload.device)
    if model.scorer:
        fit_prototypes(model, workload.base, info.test_size)
    else:
        image = build_inference_example(read_image(workload.base.records[0].path), info.test_size).image
        with model.autocast():
            maps = model.extract_feat([image])
            _, outputs = model.roi_head.regress_boxes(maps, model.rpn_head.propose(maps, model.test_cfg.rpn))
        scores = outputs.logits.softmax(1)[:, :-1].flatten()
        info.model["test_cfg"]["rcnn"]["score_thr"] = float(scores.topk(NMS_INPUT_COUNT).values[-1])
    path = Path(tempfile.mkdtemp(dir=workload.temp_dir), MODEL_FILE)
    save_model(path, model.state_dict(), info)
    return path
