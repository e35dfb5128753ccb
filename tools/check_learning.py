"""Check that each method family learns: train both stages on real images, then measure AP50 on the shots.

Each recipe keeps its modules, losses and optimizer, and is scaled down to take a minute on one core. This
tests the implementation; it does not measure accuracy on unseen images.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from mmfsod import keep_freed_memory
from mmfsod.config.components import is_component_of
from mmfsod.config.loader import load_config
from mmfsod.config.schema import RunConfig
from mmfsod.config.values import ConfigValues
from mmfsod.data.benchmarks.voc import VocBenchmark
from mmfsod.engine.train import train
from mmfsod.evaluation import evaluate
from mmfsod.inference.predictor import detect_records, move_model_to_device
from mmfsod.models import MultiScaleRCNN
from mmfsod.storage.model_file import load_model

# (steps, learning rate) of each stage. TFA needs more steps because it fine-tunes only the last layer.
FAMILIES = {
    "tfa_r101": [(100, 0.005), (600, 0.02)],
    "fsce_r101": [(150, 0.005), (200, 0.005)],
    "htrpn_r101": [(150, 0.005), (200, 0.005)],
    "imted_vit-s": [(100, 0.002), (320, 0.002)],
    "pdc_vit-s": [(100, 0.002), (320, 0.002)],
    "mpsr_r101": [(100, 0.005), (200, 0.001)],
    "mpsr-pdc_r101": [(100, 0.005), (200, 0.001)],
}
SHOTS, LONG_SIDE, MIN_AP50 = 3, 192, 70


class FourClasses(VocBenchmark):
    base_classes = ("cat", "dog")
    novel_classes = ("bird", "bus")


def load_small_config(recipe: str, steps: int, learning_rate: float) -> RunConfig:
    values = load_config(recipe, {"shots.k": SHOTS, "shots.seed": 0}).to_dict()
    size = dict(long_side=LONG_SIDE)
    pipeline = [dict(type="ResizeTo", **size), dict(type="RandomFlip", prob=0.5)]
    if is_component_of("model", values["model"], MultiScaleRCNN):
        pipeline.append(dict(type="ObjectPyramid", scales=[32, 64, 128]))
        values["model"].update(rpn_levels=[0, 1, 2], roi_levels=[0, 0, 0])
    if "depth" in values["model"]["backbone"]:
        values["model"]["backbone"].update(depth=18, pretrained="timm/resnet18.tv_in1k")
        values["model"]["roi_head"]["bbox_head"]["fc_out_channels"] = 256
    else:
        values["model"]["roi_head"]["bbox_head"]["decoder"] = dict(width=128, depth=2, heads=4)
        # The learning rate of the new layers would destroy the encoder's pretrained weights.
        values["optim_wrapper"]["paramwise_cfg"]["custom_keys"]["backbone"] = dict(lr_mult=0.01)
    if "sampling" in values["model"]["roi_head"]:
        values["model"]["roi_head"]["sampling"]["per_box"] = 10
    overrides = {
        "model.neck.out_channels": 64,
        "model.train_cfg.rpn.sampler.num": 64,
        "model.train_cfg.rpn_proposal.nms_pre": 100,
        "model.train_cfg.rcnn.sampler.num": 32,
        "model.test_cfg.rpn.nms_pre": 100,
        "test_size": size,
        "train_pipeline": pipeline,
        "batch": dict(total=2, per_device=2, workers=0),
        "schedule": dict(steps=steps, warmup=20, warmup_factor=0.01, milestones="cosine", gamma=0.1),
        "optim_wrapper.optimizer.lr": learning_rate,
    }
    return RunConfig.from_dict(values).replace(overrides)


def train_and_evaluate(family: str, benchmark: VocBenchmark, directory: Path) -> ConfigValues:
    base_schedule, schedule = FAMILIES[family]
    cfg = load_small_config(f"{family}_voc", *schedule)
    base_cfg = load_small_config(str(cfg.base_recipe), *base_schedule).replace(
        {"work_dir": directory / "base"}
    )
    cfg = cfg.replace({"base_model": train(base_cfg, benchmark), "work_dir": directory / "shots"})
    model, info = load_model(train(cfg, benchmark))
    move_model_to_device(model, cfg.precision, cfg.feature_cache)
    shots = benchmark.shots(SHOTS, seed=cfg.shots.seed)
    (detections,) = detect_records([model], shots.records, info.test_size)
    return evaluate(shots, detections, info.classes, benchmark.metric, benchmark.novel_classes)


def main() -> int:
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path, help="directory with VOCdevkit/VOC2007, or a subset")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    args = parser.parse_args()
    benchmark, passed = FourClasses(args.data_root, years=2007), True
    for family in args.families:
        start_time = time.process_time()
        with tempfile.TemporaryDirectory() as directory:
            metrics = train_and_evaluate(family, benchmark, Path(directory))
        summary = "  ".join(f"{name} {metrics[name]:5.1f}" for name in ("AP50", "bAP50", "nAP50"))
        print(f"{family:14} {summary}  {time.process_time() - start_time:.0f} CPU-seconds", flush=True)
        passed &= metrics["AP50"] >= MIN_AP50
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
