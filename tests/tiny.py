"""A detector, a data set and configs that are small enough to train in a fraction of a second."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import mmfsod.compat  # noqa: F401

# isort: split
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from safetensors import safe_open
from safetensors.torch import load_file, save

from mmfsod.config.values import apply_overrides
from mmfsod.engine.hooks.progress import ProgressHook
from mmfsod.storage.builder import build_detector

COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
PROPOSALS = dict(nms_pre=30, max_per_img=12, min_bbox_size=0, nms=dict(type="nms", iou_threshold=0.7))
MODEL = dict(
    type="FewShotRCNN",
    frozen=[],
    backbone=dict(
        type="ViTBackbone",
        arch="vit_tiny_patch16_224",
        pretrained=None,
        overrides=dict(depth=1, embed_dim=8, num_heads=2, patch_size=8, img_size=48),
    ),
    neck=dict(type="DilatedPyramid", out_channels=8, dilations=[1]),
    rpn_head=dict(
        type="TernaryRPNHead",
        anchor_generator=dict(type="AnchorGenerator", scales=[2], ratios=[0.5, 1, 2]),
        loss_bbox=dict(type="L1Loss"),
        potential_thr=0.3,
        contrast=dict(type="ContrastiveHead", dim=8, min_iou=0.3, loss_weight=0.5),
    ),
    roi_head=dict(
        type="PDCRoIHead",
        bbox_roi_extractor=dict(type="PyramidRoIExtractor", output_size=2, finest_scale=8),
        bbox_head=dict(type="Shared2FCBBoxHead", fc_out_channels=8, loss_bbox=dict(type="L1Loss")),
        contrast=dict(type="ContrastiveHead", dim=8, min_iou=0.5, loss_weight=0.5, halve_at=[3]),
        sampling=dict(per_box=3, std=[0.1, 0.1, 0.1, 0.1]),
        sampled_contrast=dict(type="ContrastiveHead", dim=8),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(type="BatchedMaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.3, min_pos_iou=0.1),
            sampler=dict(type="HierarchicalSampler", num=16, pos_fraction=0.5),
        ),
        rpn_proposal=PROPOSALS,
        rcnn=dict(
            assigner=dict(
                type="BatchedMaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False
            ),
            sampler=dict(type="BatchedRandomSampler", num=8, pos_fraction=0.5),
        ),
    ),
    test_cfg=dict(
        rpn=PROPOSALS, rcnn=dict(score_thr=0.01, nms=dict(type="nms", iou_threshold=0.5), max_per_img=10)
    ),
)
BASE_STAGE = dict(
    _base_="mmfsod::_base_/runtime.py",
    model=MODEL,
    precision="float32",
    test_size=dict(long_side=48, multiple=8),
    train_pipeline=[dict(type="ResizeTo", long_side=[40, 48], multiple=8), dict(type="RandomFlip", prob=0.5)],
    optim_wrapper=dict(optimizer=dict(type="AdamW", lr=0.01, fused=True), clip_grad=dict(max_norm=5)),
    batch=dict(total=2, per_device=2, workers=0),
    schedule=dict(steps=6, warmup=3, warmup_factor=0.1, milestones=[5]),
    offsets=dict(min_iou=0.1, images=2),
    log_every=1,
    checkpoint_every=2,
)
FINE_TUNING = dict(
    _base_="tiny_base.py",
    stage="finetune",
    base_recipe="tiny_base.py",
    model=dict(frozen=["backbone"], roi_head=dict(sampling=dict(std=None))),
    shots=dict(k=2, seed=0),
)
# The overrides that shrink the shipped `proto` recipe. Its scorer, feature cache and precision stay.
SMALL_PROTO = dict(
    model=dict(
        backbone=dict(pretrained=None, overrides=dict(depth=1, embed_dim=16, num_heads=2, img_size=70)),
        neck=dict(out_channels=8),
        roi_head=dict(bbox_head=dict(fc_out_channels=8)),
    ),
    test_size=dict(long_side=70),
    train_pipeline=[dict(type="ResizeTo", long_side=70, multiple=14), dict(type="RandomFlip", prob=0.5)],
    **{key: BASE_STAGE[key] for key in ("batch", "offsets", "log_every", "checkpoint_every")},
    schedule=dict(steps=6, warmup=2),
)


def build_model_config(overrides=None):
    return apply_overrides(json.loads(json.dumps(MODEL)), overrides or {})


def build_tiny_detector(overrides=None, device="cpu", classes=tuple(COLORS)):
    """Its weights are large, so that scores and boxes differ clearly from one another."""
    torch.manual_seed(0)
    model = build_detector(build_model_config(overrides), classes)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.move_to_device(torch.device(device), "float32")
    return model


def build_batch(*objects, size=(48, 64)):
    """Noise images and their samples. Each argument lists one image's (label, x1, y1, x2, y2)."""
    generator = torch.Generator().manual_seed(1)
    images, samples = [], []
    for rows in objects:
        rows = torch.tensor(rows, dtype=torch.float32).view(-1, 5)
        sample = DetDataSample(
            metainfo=dict(ori_shape=size, img_shape=size, pad_shape=size, scale_factor=(1.0, 1.0))
        )
        sample.gt_instances = InstanceData(bboxes=rows[:, 1:], labels=rows[:, 0].long())
        images.append(torch.randint(256, (3, *size), dtype=torch.uint8, generator=generator))
        samples.append(sample)
    return images, samples


def detect(model, images, maps=None):
    """Return each image's boxes, scores and labels, in the pixels of the given image."""
    with model.autocast():
        samples = model.predict(images, [DetDataSample() for _ in images], rescale=False, maps=maps)
    return [
        tuple(sample.pred_instances.get(key) for key in ("bboxes", "scores", "labels")) for sample in samples
    ]


def write_project(directory):
    """Writes data/, tiny_base.py, tiny.py, proto_base.py and proto.py. Blue is the novel class."""
    directory = Path(directory)
    for subset, count in {"train": 9, "test": 5}.items():
        _write_scenes(directory / "data", subset, count)
    data = dict(
        benchmark="custom", root=str(directory / "data"), train="train.json", test="test.json", novel=["blue"]
    )
    write_config(directory / "tiny_base.py", **BASE_STAGE, data=data)
    write_config(directory / "tiny.py", **FINE_TUNING)
    proto = dict(SMALL_PROTO, data=dict(data, _delete_=True))
    write_config(directory / "proto_base.py", _base_="mmfsod::proto_dinov2-s_voc_base", **proto)
    write_config(
        directory / "proto.py", _base_="mmfsod::proto_dinov2-s_voc", base_recipe="proto_base.py", **proto
    )
    return directory


def write_config(path, **settings):
    path.write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    return path


def _write_scenes(directory, subset, count):
    directory.mkdir(parents=True, exist_ok=True)
    random, names = np.random.default_rng(count), list(COLORS)
    images, annotations = [], []
    for index in range(count):
        height, width = (60, 48) if index % 4 == 3 else (48, 60)
        pixels = random.integers(90, 140, (height, width, 3), dtype=np.uint8)
        for position, label in enumerate((index % 3, (index + 1) % 3)):
            x, y, w, h = 24 * position + 2, *random.integers((2, 14, 14), (24, 21, 21)).tolist()
            pixels[y : y + h, x : x + w] = COLORS[names[label]]
            box = [x + 0.1, y + 0.7, w - 0.3, h - 1.1]
            annotations.append(dict(id=len(annotations), image_id=index, category_id=label, bbox=box))
        images.append(dict(id=index, file_name=f"{subset}{index}.png", width=width, height=height))
        Image.fromarray(pixels).save(directory / images[-1]["file_name"])
    categories = [dict(id=label, name=name) for label, name in enumerate(names)]
    labels = dict(images=images, annotations=annotations, categories=categories)
    (directory / f"{subset}.json").write_text(json.dumps(labels))


def rewrite_model(run, overrides):
    """`overrides` holds dotted keys to set in the description of the run's model file."""
    tensors, path = {name: t.clone() for name, t in load_weights(run).items()}, Path(run, "model.safetensors")
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["mmfsod"])
    description = apply_overrides(description, overrides)
    path.write_bytes(save(tensors, {"mmfsod": json.dumps(description)}))


def run_until_interrupted(command, monkeypatch, arguments, step):
    """Runs the command, with Ctrl-C pressed when `step` steps are done."""

    def before_step(hook, runner, *_, original=ProgressHook.before_train_iter, **__):
        if runner.iter == step:
            raise KeyboardInterrupt
        original(hook, runner, runner.iter)

    with monkeypatch.context() as patch:
        patch.setattr(ProgressHook, "before_train_iter", before_step)
        command(*arguments, status=130)


def load_weights(run):
    return load_file(Path(run, "model.safetensors"))


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(load_weights(first), load_weights(second), rtol=0, atol=tolerance)


def read_log_rows(run):
    return [json.loads(line) for line in Path(run, "log.jsonl").read_text().splitlines()]
