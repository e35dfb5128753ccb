"""Plug-ins and user configs, which the limits for model files do not restrict."""

from pathlib import Path

import pytest
import tiny
import torch

# isort: split
from mmdet.registry import MODELS
from torch import nn

from mmfsod.models import PDCRoIHead
from mmfsod.storage.model_file import load_model, read_model_info

FINE_TUNE = ("train", "tiny.py", "--base", "base", "--work-dir", "run", "--cfg-options")
BASE = ("train", "tiny_base.py", "--work-dir", "run", "--cfg-options")


class QueueHead(PDCRoIHead):
    def __init__(self, queue=4, **settings):
        super().__init__(**settings)
        self.register_buffer("queue", torch.zeros(queue))
        self.my_contrast = nn.Linear(8, 1)

    def proposal_loss(self, maps, sampled, outputs, targets):
        loss = self.my_contrast(outputs.embeddings).square().mean()
        return super().proposal_loss(maps, sampled, outputs, targets) | {"loss_extra": loss}


@pytest.fixture(autouse=True)
def register_plugin(project, monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, "QueueHead", QueueHead)


def test_fine_tuning_plugin_head_with_new_weights_and_large_queue_trains_and_reopens(command):
    log = command(*FINE_TUNE, "model.roi_head.type=QueueHead", "model.roi_head.queue=65536").err
    assert "roi_head.my_contrast" in log and "refuse" not in log
    model, info = load_model("run")
    assert len(model.roi_head.queue) == 65536 and model.roi_head.offset_sampler.std == info.offsets["std"]
    assert tiny.read_log_rows("run")[0]["loss_extra"] > 0


def test_fine_tuning_plugin_layer_named_like_contrast_is_inherited(command):
    option = "model.roi_head.type=QueueHead"
    command("train", "tiny_base.py", "--work-dir", "queue", "--cfg-options", option)
    frozen = "model.frozen=['roi_head.my_contrast']"
    command("train", "tiny.py", "--base", "queue", "--work-dir", "run", "--cfg-options", option, frozen)
    key = "roi_head.my_contrast.weight"
    assert tiny.load_weights("run")[key].equal(tiny.load_weights("queue")[key])


def test_fine_tuning_new_builtin_layer_error_names_working_remedy(command):
    option = "model.neck.neighbours=[1]"
    assert "add 'neck.edges' to inherit.reset" in command.get_error_message(*FINE_TUNE, option)
    command(*FINE_TUNE, option, "inherit.reset=['neck.edges']", "--work-dir", "other")
    assert "neck.edges.weight" in tiny.load_weights("other")


def test_fine_tuning_does_not_read_pretrained_weights(command):
    tiny.rewrite_model("base", {"model.backbone.pretrained": "missing.pth"})
    command(*FINE_TUNE, "schedule.steps=1")
    key = "backbone.vit.pos_embed"
    assert tiny.load_weights("run")[key].equal(tiny.load_weights("base")[key])


def test_train_init_cfg_applies_and_is_not_stored(command):
    init_cfg = "model.rpn_head.init_cfg={'type':'Constant','layer':'Conv2d','val':0.25}"
    command(*BASE, init_cfg, "model.frozen=['rpn_head']")
    assert (load_model("run")[0].rpn_head.rpn_conv.weight == 0.25).all()
    assert "init_cfg" not in read_model_info(Path("run/model.safetensors")).model["rpn_head"]


def test_train_config_beyond_model_file_limits_warns_before_first_step(command):
    log = command(*BASE, "model.test_cfg.rcnn.refine=11", "schedule.steps=1").err
    assert "will refuse to open" in log and log.index("the limit is 10") < log.index("loss")
