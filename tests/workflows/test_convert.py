import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_systems import CLASSES, shrink_config, write_synthetic_labels

import mmfsod.models  # noqa: F401  # isort: skip
import mmdet
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.logging import HistoryBuffer

from mmfsod.cli import main
from mmfsod.config.loader import load_config
from mmfsod.data.training_set import build_inference_example
from mmfsod.engine.train import train
from mmfsod.errors import UserError
from mmfsod.inference.predictor import detect_image
from mmfsod.storage.builder import build_detector
from mmfsod.storage.mmdet_checkpoint import parse_config_text
from mmfsod.storage.model_file import load_model
from mmfsod.workflows.convert import convert

STOCK_CONFIGS = Path(mmdet.__file__).parent / ".mim/configs"
BASE_CLASSES = CLASSES[:2]


def build_stock_detector(name):
    """Build a narrowed stock MMDetection detector with random weights and batch-norm statistics."""
    cfg = Config.fromfile(STOCK_CONFIGS / "faster_rcnn" / name)
    cfg.model.backbone.update(base_channels=8, init_cfg=None)
    cfg.model.neck.update(in_channels=[32, 64, 128, 256], out_channels=16)
    cfg.model.rpn_head.update(in_channels=16, feat_channels=16)
    cfg.model.roi_head.bbox_roi_extractor.update(out_channels=16)
    cfg.model.roi_head.bbox_roi_extractor.roi_layer.use_torchvision = True
    cfg.model.roi_head.bbox_head.update(in_channels=16, fc_out_channels=32, num_classes=len(BASE_CLASSES))
    cfg.model.test_cfg.rpn.max_per_img = 50
    torch.manual_seed(0)
    model = MODELS.build(copy.deepcopy(cfg.model)).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1.5)
    model.roi_head.bbox_head.fc_cls.weight.data.mul_(5)
    model.backbone.conv1.weight.data.mul_(cfg.model.data_preprocessor.std[0] / 58)
    return cfg, model


def save_mmengine_checkpoint(path, cfg, model, **overrides):
    losses = HistoryBuffer([0.5, 0.4], [1, 1])
    content = {
        "meta": {"cfg": cfg.pretty_text, "dataset_meta": {"classes": BASE_CLASSES}, "seed": np.int64(3)},
        "state_dict": model.state_dict(),
        "message_hub": {"log_scalars": {"train/loss": losses}, "runtime_info": {"best": np.float64(0.4)}},
    }
    torch.save(content | overrides, path)
    return path


@pytest.fixture(scope="module")
def stock():
    return build_stock_detector("faster-rcnn_r50_fpn_1x_coco.py")


@pytest.mark.parametrize("name", ["faster-rcnn_r50_fpn_1x_coco.py", "faster-rcnn_r50-caffe_fpn_1x_coco.py"])
def test_convert_stock_detector_gives_equal_predictions_and_fine_tunes(tmp_path, name):
    cfg, stock_model = build_stock_detector(name)
    checkpoint = save_mmengine_checkpoint(tmp_path / "epoch_12.pth", cfg, stock_model)
    assert main(["convert", str(checkpoint), "--out", str(tmp_path / "base")]) == 0
    converted, info = load_model(tmp_path / "base")
    assert (info.classes, info.test_size) == (list(BASE_CLASSES), {"long_side": 1333, "short_side": 800})

    rgb = np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8)
    sample = DetDataSample(metainfo=dict(img_shape=(96, 128), ori_shape=(96, 128), scale_factor=(1.0, 1.0)))
    with torch.no_grad():
        inputs = [torch.from_numpy(rgb).permute(2, 0, 1).flip(0)]
        expected = stock_model.test_step({"inputs": inputs, "data_samples": [sample]})[0].pred_instances
    detections = detect_image(converted, build_inference_example(rgb, {"long_side": 128}))
    assert len(expected) > 10 and detections.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(detections.boxes, expected.bboxes, atol=1e-2)
    np.testing.assert_allclose(detections.scores, expected.scores, atol=1e-5)

    tuning = shrink_config(load_config("tfa_r101_voc", {"base_model": str(tmp_path / "base")}))
    tuned, _ = load_model(
        train(tuning.replace({"work_dir": tmp_path / "tuned"}), write_synthetic_labels(tmp_path))
    )
    image = [torch.from_numpy(rgb).permute(2, 0, 1)]
    torch.testing.assert_close(tuned.extract_feat(image).pyramid, converted.extract_feat(image).pyramid)


@pytest.mark.parametrize("modulator", [False, True])
def test_convert_imted_checkpoint_maps_all_tensors(tmp_path, modulator):
    cfg = shrink_config(load_config("imted_vit-s_coco_base"))
    cfg = cfg.replace({"model.roi_head.bbox_roi_extractor.modulator": modulator})
    state = {
        name: torch.randn(t.shape).to(t)
        for name, t in build_detector(cfg.model, BASE_CLASSES).state_dict().items()
    }
    released = {}
    for name, tensor in state.items():
        name = name.replace("neck.resample.0", "backbone.fpn1").replace("neck.resample.1", "backbone.fpn2")
        name = name.replace("bbox_roi_extractor.modulator.", "").replace(".vit.", ".")
        released[name.replace(".gain", ".mfm_factor").replace(".lift.", ".mfm_fc.")] = tensor
    assert {"neck.lateral_convs.3.ln.bias", "roi_head.bbox_head.decoder_box_norm.bias"} < released.keys()
    model = dict(
        type="imTED",
        roi_skip_fpn=not modulator,
        backbone=dict(type="VisionTransformer", embed_dim=32, depth=2, num_heads=2),
        neck=dict(type="SimpleFPN", out_channels=16, use_residual=False),
        rpn_head=dict(
            anchor_generator=cfg.model["rpn_head"]["anchor_generator"] | {"strides": [4, 8, 16, 32, 64]}
        ),
        roi_head=dict(bbox_head=dict(type="MAEBBoxHead", embed_dim=16, depth=2, num_heads=2)),
        test_cfg=cfg.model["test_cfg"],
    )
    text = f"model = {model}\nimg_norm_cfg = dict(mean=[1, 2, 3], std=[4, 5, 6], to_rgb=True)"
    content = {"state_dict": released, "meta": {"config": text, "CLASSES": BASE_CLASSES}}
    torch.save(content, tmp_path / "imted.pth", _use_new_zipfile_serialization=False)
    converted, _ = load_model(convert(tmp_path / "imted.pth", tmp_path))
    torch.testing.assert_close(dict(converted.state_dict()), state)
    assert converted.mean.flatten().tolist() == [1, 2, 3]


def test_convert_checkpoint_with_code_does_not_execute_it(tmp_path, stock):
    class PicklePayload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    with pytest.raises(UserError, match="tensors, plain data and logs"):
        convert(save_mmengine_checkpoint(tmp_path / "object.pth", *stock, extra=PicklePayload()), tmp_path)
    meta = {"cfg": f"model = open({str(tmp_path / 'ran')!r}, 'w')"}
    with pytest.raises(UserError, match="not plain data"):
        convert(save_mmengine_checkpoint(tmp_path / "text.pth", *stock, meta=meta), tmp_path)
    assert not (tmp_path / "ran").exists()


def test_convert_missing_metadata_or_existing_model_error_includes_hint(tmp_path, stock):
    checkpoint, config = (
        save_mmengine_checkpoint(tmp_path / "bare.pth", *stock, meta={}),
        tmp_path / "config.py",
    )
    stock[0].dump(config)
    for config_path, classes, hint in (
        (None, BASE_CLASSES, "--config"),
        (config, (), "--classes"),
        (config, CLASSES, "2 classes"),
    ):
        with pytest.raises(UserError, match=hint):
            convert(checkpoint, tmp_path, config_path, classes)
    assert load_model(convert(checkpoint, tmp_path, config, ["b", "a"]))[1].classes == ["b", "a"]
    with pytest.raises(UserError, match="holds a model already"):
        convert(checkpoint, tmp_path, config, BASE_CLASSES)


def test_convert_unsupported_detector_is_rejected(tmp_path, stock):
    cfg, model = copy.deepcopy(stock[0]), copy.deepcopy(stock[1])
    model.roi_head.extra = torch.nn.Linear(1, 1)
    with pytest.raises(UserError, match=r"roi_head\.extra"):
        convert(save_mmengine_checkpoint(tmp_path / "extra.pth", cfg, model), tmp_path)
    cfg.model.backbone.dilations = (1, 1, 1, 2)
    with pytest.raises(UserError, match="dilations"):
        convert(save_mmengine_checkpoint(tmp_path / "dilated.pth", cfg, stock[1]), tmp_path)


KEYS = st.sampled_from(["type", "a_b", "depth"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | KEYS


@given(
    st.recursive(
        LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=6
    )
)
def test_parse_config_text_dumped_config_round_trips(value):
    text = Config({"model": value, "format": 1}, format_python_code=False).pretty_text
    assert parse_config_text(text, "file")["model"] == json.loads(json.dumps(value))
