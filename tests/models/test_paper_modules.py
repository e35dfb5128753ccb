import math
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from small_systems import CLASSES, shrink_config, write_synthetic_labels
from torch.nn import functional as F

import mmfsod.engine.optim.layer_decay  # noqa: F401  # isort: skip
from mmengine.optim import build_optim_wrapper
from PIL import Image

from mmfsod.config.loader import load_config
from mmfsod.data.records import Box, LabelSet, Record
from mmfsod.data.training_set import SampleIndex, TrainingSet
from mmfsod.engine.initialization import initialize_model
from mmfsod.errors import UserError
from mmfsod.models.backbones.mae import resize_positions
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.models.roi_heads.roi_extractors.backbone import BackboneRoIExtractor
from mmfsod.models.structures import FeatureMaps
from mmfsod.storage.builder import build_detector


def get_rates_and_decays(recipe):
    cfg = shrink_config(load_config(recipe))
    model = build_detector(cfg.model, CLASSES)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    rate = cfg.optim_wrapper["optimizer"]["lr"]
    options = {p: (pytest.approx(g["lr"] / rate), g["weight_decay"]) for g in groups for p in g["params"]}
    return {name: options[p] for name, p in model.named_parameters() if p in options}, len(groups)


def test_layer_decay_in_base_training_scales_encoder_rates():
    options, groups = get_rates_and_decays("imted_vit-s_voc_base")
    assert options["backbone.vit.pos_embed"] == options["backbone.vit.cls_token"] == (0.75**3, 0)
    assert options["backbone.vit.patch_embed.proj.weight"] == (0.75**3, 0.05)
    assert options["backbone.vit.blocks.0.attn.qkv.weight"] == (0.75**2, 0.05)
    assert options["backbone.vit.blocks.1.norm1.weight"] == (0.75, 0)
    assert options["roi_head.bbox_head.decoder_blocks.0.mlp.fc1.weight"] == (1, 0.05)
    assert groups <= 9


def test_layer_decay_in_fine_tuning_scales_decoder_rates():
    options, _ = get_rates_and_decays("pdc_vit-b_coco")
    assert options["roi_head.bbox_head.norm.weight"] == (0.8**3, 0)
    assert options["roi_head.bbox_head.decoder_blocks.1.mlp.fc1.weight"] == (0.8, 0.05)
    assert options["roi_head.bbox_head.fc_cls.weight"] == (1, 0.05)
    assert not [name for name in options if name.startswith(("backbone.", "neck.resample."))]


def test_mpsr_optimizer_doubles_bias_rate():
    options, groups = get_rates_and_decays("mpsr_r101_voc")
    assert (options["rpn_head.rpn_conv.bias"], options["rpn_head.rpn_conv.weight"], groups) == (
        (2, 0),
        (1, 1e-4),
        2,
    )


@given(st.integers(1, 90), st.integers(1, 90))
def test_resize_positions_any_grid_preserves_axes(rows, columns):
    y, x = torch.meshgrid(torch.arange(14.0), torch.arange(14.0), indexing="ij")
    table = F.pad(torch.stack([y, x], 2).view(1, 196, 2), (0, 0, 1, 0), value=99)
    grid = resize_positions(table, rows, columns).view(rows, columns, 2)
    expected = (torch.arange(rows) + 0.5) * 14 / (rows + 0.1) - 0.5
    torch.testing.assert_close(grid[:, 0, 0], expected.clamp(0, 13), atol=0.2, rtol=0)
    torch.testing.assert_close(grid[:, :, 0], grid[:, :1, 0].expand(-1, columns), atol=1e-4, rtol=0)


def test_modulator_matches_pooling_lifted_pyramid():
    torch.manual_seed(0)
    pyramid = tuple(torch.randn(1, 4, 256 // stride, 256 // stride) for stride in (4, 8, 16, 32))
    maps = FeatureMaps(pyramid, torch.randn(1, 6, 16, 16), torch.tensor([[256.0, 256.0]]))
    extractor = BackboneRoIExtractor(6, [16], modulator=True, pyramid_channels=4)
    roi = torch.tensor([[0.0, 20, 30, 170, 200]])  # Its size belongs to stride 8.
    baseline = torchvision.ops.roi_align(maps.backbone, roi, 7, 1 / 16, aligned=True)
    torch.testing.assert_close(extractor(maps, roi), baseline)
    gain = extractor.modulator.gain.data.normal_()[:, None, None]
    lifted = torchvision.ops.roi_align(extractor.modulator.lift(pyramid[1]), roi, 7, 1 / 8, aligned=True)
    torch.testing.assert_close(extractor(maps, roi), baseline + gain * lifted)


@pytest.mark.parametrize("seed", range(3))
def test_object_pyramid_crop_is_centered_and_zero_padded(tmp_path, seed):
    pixels = np.full((70, 200, 3), 100, np.uint8)
    pixels[:35, 60:130] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    record = Record("a", tmp_path / "a.png", 200, 70, (Box("green", 60, 0, 130, 35),))
    dataset = TrainingSet(LabelSet(CLASSES, [record]), [dict(type="ObjectPyramid", scales=[32, 70])])
    sample = dataset[SampleIndex(0, seed)].sample
    assert [crop.shape for crop in sample.object_crops] == [(3, 32, 32), (3, 70, 70)]
    column = sample.object_crops[1][0, :, 35].tolist()
    assert (column[0], column[35], column[-1], column.count(255)) == (0, 255, 100, 35)
    assert sample.object_label.tolist() == [1]


def test_mpsr_loss_adds_crops_to_both_classifiers(tmp_path):
    cfg = shrink_config(load_config("mpsr_r101_voc_base"))
    cfg = cfg.replace({"train_pipeline.2.scales": [32, 64, 128, 256, 512, 800]})
    model, _ = initialize_model(cfg, CLASSES, None)
    for layer, bias in (
        (model.rpn_head.rpn_cls, [0.5] * 3),
        (model.roi_head.bbox_head.fc_cls, [1.0, 1, 1, 2]),
    ):
        layer.weight.data.zero_()
        layer.bias.data.copy_(torch.tensor(bias))
    image, sample = TrainingSet(write_synthetic_labels(tmp_path), cfg.train_pipeline)[SampleIndex(0, 0)]
    losses = []
    for loss in (FewShotRCNN.loss, type(model).loss):
        torch.manual_seed(0)
        with torch.no_grad():
            losses.append(loss(model, [image], [sample]))
    baseline, refined = losses
    central = 3 * (5 * 2 * 2 + 3 * 3)
    expected = (32 * baseline["loss_rpn_cls"] + central * math.log1p(math.exp(-0.5))) / (32 + central)
    assert refined["loss_rpn_cls"].item() == pytest.approx(float(expected), rel=1e-5)
    assert refined["loss_refine_cls"].item() == pytest.approx(0.1 * math.log(3 + math.e), rel=1e-5)

    del sample.object_crops
    with pytest.raises(UserError, match="ObjectPyramid"):
        model.loss([image], [sample])


RANK_SCRIPT = """
import sys
from pathlib import Path

import torch
from small_systems import CLASSES, write_synthetic_labels, shrink_config
from mmfsod.compat.distributed import join_process_group
from mmfsod.data.training_set import TrainingSet
from mmfsod.config.loader import load_config
from mmfsod.engine.initialization import initialize_model
from mmfsod.engine.runner import FewShotRunner

directory = Path(sys.argv[1])
directory.mkdir()
join_process_group("pytorch")
cfg = shrink_config(load_config("imted_vit-s_voc_base", {"work_dir": str(directory)}))
cfg = cfg.replace({"batch.total": 3, "batch.per_device": 1, "schedule.steps": 2})
model, _ = initialize_model(cfg, CLASSES, None)
FewShotRunner(cfg, model, TrainingSet(write_synthetic_labels(directory), cfg.train_pipeline)).train()
torch.save(model.state_dict(), directory / "state.pt")
"""


def test_batch_norm_with_unequal_shards_is_equal_across_ranks(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    env = os.environ | group | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK_SCRIPT, tmp_path / rank], env=env | {"RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / rank / "state.pt", weights_only=True) for rank in "01")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first["neck.resample.0.1.running_mean"].any()
