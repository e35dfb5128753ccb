"""MMDetection's modules and options inside FewShotRCNN: each changes the result or is rejected by name."""

import copy
import json
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
from stock import OBJECTS

# isort: split
from mmdet.models.task_modules import BaseAssigner, BaseSampler
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.structures import InstanceData

from mmfsod import FewShotDetector
from mmfsod.config.schema import validate_keys
from mmfsod.errors import UserError
from mmfsod.models.structures import Targets
from mmfsod.models.task_modules.sampling import MISSING_INPUTS
from mmfsod.storage.builder import build_detector
from mmfsod.storage.model_file import ModelInfo, save_model

RESNET = {
    "backbone": dict(type="ResNetBackbone", depth=18, width=8),
    "neck": dict(type="FPN", out_channels=8, num_outs=5),
}
ROI_LAYER = dict(type="RoIAlign", output_size=2, sampling_ratio=1)
STOCK_RPN = dict(type="RPNHead", feat_channels=8, anchor_generator=tiny.MODEL["rpn_head"]["anchor_generator"])
STOCK_ROI_HEAD = dict(
    type="StandardRoIHead",
    bbox_roi_extractor=dict(type="SingleRoIExtractor", roi_layer=ROI_LAYER, finest_scale=8),
    bbox_head=dict(type="Shared2FCBBoxHead", fc_out_channels=8),
)
DOUBLE_HEAD = dict(
    type="DoubleConvFCBBoxHead", num_convs=1, num_fcs=1, conv_out_channels=8, fc_out_channels=8
)
CASCADE = {
    "roi_head": STOCK_ROI_HEAD
    | dict(
        type="CascadeRoIHead",
        num_stages=2,
        stage_loss_weights=[1, 0.5],
        bbox_head=[STOCK_ROI_HEAD["bbox_head"] | dict(reg_class_agnostic=True)] * 2,
    ),
    "train_cfg.rcnn": [tiny.MODEL["train_cfg"]["rcnn"]] * 2,
}


def list_types(registry, is_member):
    modules = registry.module_dict.items()
    return sorted(
        name for name, module in modules if module.__module__.startswith("mmdet.") and is_member(module)
    )


def run_step(overrides, size=(48, 64), tmp_path=None):
    """Return the losses and scores. With `tmp_path`, the config must also pass as a model file's."""
    validate_keys({"model": tiny.build_model_config(overrides)})
    model, (images, samples) = tiny.build_tiny_detector(overrides), tiny.build_batch(*OBJECTS, [], size=size)
    torch.manual_seed(0)
    losses = model(images, samples, mode="loss")
    sum(value for name, value in losses.items() if "loss" in name).backward()
    assert all(value.shape == () and value.isfinite() for value in losses.values()), losses
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    with torch.no_grad():
        _, scores, _ = tiny.detect(model.eval(), images[:1])[0]
    if tmp_path:
        (tmp_path / "model").touch()
        build_detector(tiny.build_model_config(overrides), model.classes, tmp_path / "model")
    return {name: value.item() for name, value in losses.items()} | {"scores": scores.tolist()}


@cache
def run_baseline():
    return run_step({})


def list_changed(result, baseline=None):
    return {name for name, value in (baseline or run_baseline()).items() if result.get(name) != value}


SAMPLER_ARGUMENTS = {
    "CombinedSampler": dict(
        pos_sampler=dict(type="InstanceBalancedPosSampler"), neg_sampler=dict(type="IoUBalancedNegSampler")
    ),
}
ASSIGNER_ARGUMENTS = {
    "ATSSAssigner": dict(topk=3),
    "CenterRegionAssigner": dict(pos_scale=0.5, neg_scale=0.8),
    "MaxIoUAssigner": dict(pos_iou_thr=0.2, neg_iou_thr=[0.01, 0.1]),
}
STAGE_LOSSES = {"rpn": "loss_rpn_cls", "rcnn": "loss_cls"}


@pytest.mark.parametrize("stage", STAGE_LOSSES)
@pytest.mark.parametrize("name", list_types(TASK_UTILS, lambda module: issubclass(module, BaseSampler)))
def test_stock_sampler_changes_loss_or_is_rejected_by_name(name, stage, tmp_path):
    counts = {} if "Pseudo" in name else dict(num=6, pos_fraction=0.5)
    overrides = {f"train_cfg.{stage}.sampler": dict(type=name, **counts, **SAMPLER_ARGUMENTS.get(name, {}))}
    if name in MISSING_INPUTS or (name, stage) == ("OHEMSampler", "rpn"):
        with pytest.raises(UserError, match=f"{name} needs"):
            run_step(overrides)
    else:
        assert STAGE_LOSSES[stage] in list_changed(run_step(overrides, tmp_path=tmp_path))


@pytest.mark.parametrize("stage", STAGE_LOSSES)
@pytest.mark.parametrize("name", list_types(TASK_UTILS, lambda module: issubclass(module, BaseAssigner)))
def test_stock_assigner_changes_loss_or_is_rejected_by_name(name, stage, tmp_path):
    overrides = {f"train_cfg.{stage}.assigner": dict(type=name, **ASSIGNER_ARGUMENTS.get(name, {}))}
    if name in ASSIGNER_ARGUMENTS:
        assert STAGE_LOSSES[stage] in list_changed(run_step(overrides, tmp_path=tmp_path))
    else:
        with pytest.raises(UserError, match=f"{name} needs"):
            run_step(overrides)


@pytest.mark.parametrize("replaced", [["assigner"], ["sampler"], ["assigner", "sampler"]], ids="+".join)
def test_per_image_fallback_matches_batched_path(replaced):
    """The samplers keep every box, so the losses do not depend on random numbers."""
    batched = {f"train_cfg.{stage}.sampler.num": 1000 for stage in STAGE_LOSSES} | {
        "roi_head.sampling.per_box": 0
    }
    types = {"assigner": "MaxIoUAssigner", "sampler": "RandomSampler"}
    stock = {f"train_cfg.{stage}.{key}.type": types[key] for stage in STAGE_LOSSES for key in replaced}
    actual, expected = run_step(batched | stock), run_step(batched)
    # MMDetection's normalizer counts one positive for the image that has none.
    assert actual.pop("loss_rpn_bbox") == pytest.approx(expected.pop("loss_rpn_bbox"), rel=0.01)
    assert actual.pop("scores") == expected.pop("scores") and actual == pytest.approx(expected, rel=1e-4)


def test_ohem_sampler_selects_harder_rois_than_random():
    sampler = dict(num=2, pos_fraction=0, add_gt_as_proposals=False)
    hard, random = (
        run_step({"train_cfg.rcnn.sampler": dict(sampler, type=name)})["loss_cls"]
        for name in ("OHEMSampler", "RandomSampler")
    )
    assert hard > random


BOX_LOSS_MODULES = ("iou_loss", "smooth_l1_loss", "balanced_l1_loss", "mse_loss")
BOX_LOSSES = [
    *list_types(MODELS, lambda module: module.__module__.endswith(BOX_LOSS_MODULES)),
    "GHMR",
    "L2Loss",
]


@pytest.mark.parametrize(
    ("head", "loss"), [("rpn_head", "loss_rpn_bbox"), ("roi_head.bbox_head", "loss_bbox")]
)
@pytest.mark.parametrize("name", [name for name in BOX_LOSSES if name != "L1Loss"])
def test_stock_box_loss_changes_only_box_losses(name, head, loss):
    changed = list_changed(run_step({f"{head}.loss_bbox": dict(type=name)}))
    assert loss in changed and changed <= {loss, "loss_pdc_bbox"}


def test_rpn_iou_loss_receives_decoded_boxes():
    model = tiny.build_tiny_detector({"rpn_head.loss_bbox": dict(type="IoULoss", mode="linear")})
    model.rpn_head.rpn_reg.weight.data.zero_()
    model.rpn_head.rpn_reg.bias.data.zero_()
    images, samples = tiny.build_batch(OBJECTS[1])
    maps = model.extract_feat(images)
    torch.manual_seed(0)
    anchors = model.rpn_head.sample_anchors(maps, Targets.from_samples(samples, model.device))
    torch.manual_seed(0)
    loss = model.rpn_head.loss(maps, samples, model.classify_rois)["loss_rpn_bbox"]
    torch.testing.assert_close(loss, (1 - anchors.iou[anchors.positive]).sum() / len(anchors.iou))


WIDTH = dict(out_channels=8)
LEVELS = dict(WIDTH, num_outs=5)
MAPPER = dict(type="ChannelMapper", **WIDTH)
NECKS = {
    "BFP": [MAPPER, dict(type="BFP", num_levels=4, refine_type="conv")],
    "CSPNeXtPAFPN": dict(WIDTH, num_csp_blocks=1),
    "CTResNetNeck": dict(num_deconv_filters=[8], num_deconv_kernels=[4], use_dcn=False),
    "ChannelMapper": WIDTH,
    "DilatedEncoder": dict(WIDTH, block_mid_channels=4, num_residual_blocks=1, block_dilations=[2]),
    "FPG": dict(
        LEVELS,
        stack_times=1,
        paths=["bu"],
        across_down_trans=dict(type="interpolation_conv", mode="nearest", kernel_size=3),
        across_skip_trans=None,
        skip_inds=[()] * 5,
    ),
    "FPN_DropBlock": dict(LEVELS, plugin=dict(type="DropBlock", drop_prob=0.3, block_size=1, warmup_iters=0)),
    "HRFPN": LEVELS,
    "NASFCOS_FPN": dict(LEVELS, norm_cfg=dict(type="BN"), conv_cfg=dict(type="Conv2d")),
    "NASFPN": dict(LEVELS, stack_times=1),
    "PAFPN": LEVELS,
    "SSDNeck": [MAPPER, dict(type="SSDNeck", out_channels=[8] * 5, level_strides=[2], level_paddings=[1])],
    "SSH": dict(num_scales=4, out_channels=[8] * 4),
    "YOLOV3Neck": dict(num_scales=4, out_channels=[8] * 4),
    "YOLOXPAFPN": dict(WIDTH, num_csp_blocks=1),
}
REJECTED_NECKS = {
    "DyHead": ([MAPPER, dict(type="DyHead", out_channels=16, num_blocks=1)], "DyHead.*compiled mmcv"),
    "FPN_CARAFE": (dict(LEVELS, type="FPN_CARAFE"), "FPN_CARAFE.*compiled mmcv"),
    "RFP": (dict(LEVELS, type="RFP"), "RFP needs the image"),
}


@pytest.mark.parametrize(
    "name", list_types(MODELS, lambda m: ".necks." in m.__module__ and m.__name__ != "FPN")
)
def test_stock_neck_changes_result_or_is_rejected_by_name(name, tmp_path):
    if name in REJECTED_NECKS:
        with pytest.raises(UserError, match=REJECTED_NECKS[name][1]):
            run_step(RESNET | {"neck": REJECTED_NECKS[name][0]})
        return
    overrides = RESNET | {
        "neck": NECKS[name] if isinstance(NECKS[name], list) else dict(NECKS[name], type=name)
    }
    assert "loss_rpn_cls" in list_changed(run_step(overrides, (70, 90), tmp_path), run_step(RESNET, (70, 90)))
    model = tiny.build_tiny_detector(overrides).eval()
    levels = model.extract_feat(tiny.build_batch([], size=(256, 256))[0])
    assert [256 / level.shape[3] for level in levels] == model.layout.pyramid_strides


BINARY_RPN = {"rpn_head": dict(STOCK_RPN, type="BatchedRPNHead")}
OPTIONS = [
    ({"test_cfg.rpn.nms": dict(type="soft_nms", iou_threshold=0.7, method="gaussian", sigma=0.1)}, "scores"),
    ({"train_cfg.rpn_proposal.nms": dict(type="soft_nms", iou_threshold=0.1)}, "loss_cls"),
    ({"rpn_head.loss_cls": dict(type="CrossEntropyLoss", class_weight=[1, 2, 3])}, "loss_rpn_cls"),
    ({"rpn_head.reg_decoded_bbox": True}, "loss_rpn_bbox"),
    ({"rpn_head.num_convs": 2}, "loss_rpn_cls"),
    ({"train_cfg.rpn.pos_weight": 3}, "loss_rpn_cls"),
    ({"train_cfg.rcnn.pos_weight": 3}, "loss_cls"),
    ({"train_cfg.rpn.allowed_border": 0}, "loss_rpn_cls"),
    ({"train_cfg.rpn.sampler.neg_pos_ub": 0}, "anchors_potential"),
    ({"train_cfg.rcnn.sampler.add_gt_as_proposals": False}, "loss_cls"),
    ({"roi_head.bbox_head.loss_cls": dict(type="SeesawLoss", num_classes=3)}, "scores"),
    ({"roi_head.bbox_roi_extractor": STOCK_ROI_HEAD["bbox_roi_extractor"]}, "scores"),
    (
        {
            "roi_head.bbox_roi_extractor": dict(
                type="GenericRoIExtractor", roi_layer=ROI_LAYER, aggregation="concat"
            )
        },
        "scores",
    ),
    ({"rpn_head": STOCK_RPN}, "loss_rpn_cls"),
    ({"roi_head": STOCK_ROI_HEAD}, "loss_cls"),
    (CASCADE, "scores"),
    (
        {
            "roi_head": STOCK_ROI_HEAD
            | dict(type="DoubleHeadRoIHead", reg_roi_scale_factor=1.3, bbox_head=DOUBLE_HEAD)
        },
        "scores",
    ),
]


@pytest.mark.parametrize(("overrides", "expected"), OPTIONS, ids=lambda v: str(v)[:60])
def test_option_changes_result(overrides, expected, tmp_path):
    assert expected in list_changed(run_step(overrides, tmp_path=tmp_path))


@pytest.mark.parametrize(
    "loss", [dict(type="FocalLoss"), dict(type="CrossEntropyLoss", use_sigmoid=False)], ids=str
)
def test_binary_rpn_loss_cls_changes_loss(loss):
    assert "loss_rpn_cls" in list_changed(
        run_step(BINARY_RPN | {"rpn_head.loss_cls": loss}), run_step(BINARY_RPN)
    )


def test_rcnn_nms_options_change_number_of_detections():
    options = [dict(class_agnostic=True), {}, dict(type="soft_nms")]
    counts = [
        len(
            run_step({"test_cfg.rcnn.nms": dict(option, iou_threshold=0.1), "test_cfg.rcnn.max_per_img": -1})[
                "scores"
            ]
        )
        for option in options
    ]
    assert counts[0] < counts[1] < counts[2]


def count_positive_anchors(assigner, ignored=None):
    overrides = {f"train_cfg.rpn.assigner.{key}": value for key, value in assigner.items()}
    model, (images, samples) = tiny.build_tiny_detector(overrides), tiny.build_batch([(0, 30, 22, 34, 26)])
    if ignored:
        samples[0].ignored_instances = InstanceData(bboxes=torch.tensor([ignored]))
    return model(images, samples, mode="loss")["anchors_active"]


def test_assigner_options_without_batched_implementation_have_effect():
    class ConstantOverlaps:
        def __call__(self, gt_boxes, priors):
            return torch.ones(len(gt_boxes), len(priors))

    low = dict(min_pos_iou=0.01)
    assert count_positive_anchors(low) > 1 == count_positive_anchors(low | dict(gt_max_assign_all=False))
    assert count_positive_anchors(low | dict(ignore_iof_thr=0.1), [0.0, 0, 64, 48]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TASK_UTILS.module_dict, "ConstantOverlaps", ConstantOverlaps)
        assert count_positive_anchors(dict(iou_calculator=dict(type="ConstantOverlaps"))) == 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"test_cfg.rcnn.nms.type": "no_such_nms"}, "no_such_nms"),
        ({"test_cfg.rpn.nms.sigma": 0.5}, "nms.sigma"),
        ({"rpn_head": STOCK_RPN, "train_cfg.rpn_proposal.nms.type": "print"}, "nms.type"),
        ({"roi_head": STOCK_ROI_HEAD, "test_cfg.rcnn.nms.type": "print"}, "nms.type"),
        ({"roi_head": STOCK_ROI_HEAD, "test_cfg.rcnn.refine": 1}, "refine needs"),
        ({"rpn_head.loss_cls": dict(type="CrossEntropyLoss", use_sigmoid=True)}, "use_sigmoid=False"),
        ({"rpn_head.loss_bbox.type": "GIoULoss", "rpn_head.reg_decoded_bbox": False}, "reg_decoded_bbox"),
        ({"rpn_head.anchor_generator.strides": [4, 8, 16]}, r"strides is \[4, 8, 16\].*\[8, 16, 32\]"),
        ({"roi_head.bbox_head.num_classes": 80}, "num_classes is 80.* 3"),
        ({"roi_head.bbox_head.roi_feat_size": 7}, "roi_feat_size is 7.* 2"),
        ({"neck.in_channels": [64]}, "in_channels"),
        ({"train_cfg.rpn.assigner.ignore_iof_thr": 0.5}, "ignored_instances"),
        ({"train_cfg.rpn.sampler.add_gt_as_proposals": True}, "must be False"),
        ({"train_cfg.rpn.debug": True}, "debug"),
        ({"train_cfg.rcnn.sampler.type": "HierarchicalSampler"}, "train_cfg.rpn"),
        (
            {"train_cfg.rcnn.sampler.type": "RandomSampler", "train_cfg.rcnn.sampler.per_object": True},
            "per_object",
        ),
        (
            {
                "roi_head.bbox_head": dict(
                    type="DoubleConvFCBBoxHead", num_convs=1, num_fcs=1, conv_out_channels=8
                )
            },
            "DoubleConvFCBBoxHead",
        ),
        ({"data_preprocessor": dict(type="DetDataPreprocessor")}, "model.mean"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_option_without_effect_is_rejected_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        run_step(overrides)


def test_consistent_explicit_shapes_change_nothing():
    explicit = {
        "neck.in_channels": (8,),
        "rpn_head.anchor_generator.strides": [8, (16, 16), 32],
        "roi_head.bbox_head.num_classes": 3,
        "roi_head.bbox_head.roi_feat_size": (2, 2),
    }
    assert not list_changed(run_step(explicit))


@pytest.mark.parametrize(
    "heads", [{}, {"rpn_head": STOCK_RPN, "roi_head": STOCK_ROI_HEAD}], ids=["batched", "stock"]
)
@torch.no_grad()
def test_predict_limits_apply_to_one_call(heads):
    model, (images, samples) = tiny.build_tiny_detector(heads).eval(), tiny.build_batch([])
    for limits, expected in [(dict(proposal_count=30, max_detections=20), (30, 20)), ({}, (12, 10))]:
        (sample,) = model.predict(images, copy.deepcopy(samples), **limits)
        assert (len(sample.proposals), len(sample.pred_instances)) == expected


@pytest.mark.parametrize(
    "overrides",
    [
        {"rpn_head": STOCK_RPN},
        {"roi_head": STOCK_ROI_HEAD},
        {"roi_head.bbox_roi_extractor": STOCK_ROI_HEAD["bbox_roi_extractor"]},
        {"test_cfg.rcnn.nms.type": "soft_nms"},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_export_untraceable_module_is_rejected(overrides, tmp_path):
    info = ModelInfo(list(tiny.COLORS), tiny.build_model_config(overrides), dict(long_side=48))
    save_model(tmp_path / "model.safetensors", tiny.build_tiny_detector(overrides).state_dict(), info)
    with pytest.raises(UserError, match="ONNX"):
        FewShotDetector.load(tmp_path).export()


def test_stock_heads_in_bfloat16_compute_boxes_in_float32():
    model = tiny.build_tiny_detector({"rpn_head": STOCK_RPN, "roi_head": STOCK_ROI_HEAD})
    model.compute_dtype, batch = torch.bfloat16, tiny.build_batch(*OBJECTS)
    assert {value.dtype for value in model(*batch, mode="loss").values()} == {torch.float32}
    assert model(*batch, mode="predict")[0].proposals.bboxes.dtype == torch.float32


@pytest.mark.parametrize("heads", [{"roi_head": STOCK_ROI_HEAD}, CASCADE], ids=["standard", "cascade"])
def test_recipe_with_stock_modules_trains_fine_tunes_reopens_and_predicts(heads, project, command):
    backbone = dict(type="ResNeXt", depth=50, base_channels=8, groups=2, base_width=32, frozen_stages=1)
    torch.manual_seed(0)
    weights = MODELS.build(backbone).state_dict()
    torch.save(weights, "resnext.pth")
    backbone["init_cfg"] = dict(type="Pretrained", checkpoint=str(project / "resnext.pth"))
    neck = dict(type="PAFPN", out_channels=8, num_outs=4)
    model = tiny.build_model_config(heads | {"backbone": backbone, "neck": neck, "rpn_head": STOCK_RPN})
    stage = dict(
        model=dict(model, _delete_=True), schedule=dict(steps=2), optim_wrapper=dict(optimizer=dict(lr=1e-4))
    )
    tiny.write_config(Path("stock_base.py"), _base_="tiny_base.py", **stage)
    tiny.write_config(Path("stock.py"), _base_="stock_base.py", stage="finetune", shots=dict(k=2, seed=0))

    assert "refuse" not in command("train", "stock_base.py", "--work-dir", "stock_base").err
    Path("resnext.pth").unlink()
    command("train", "stock.py", "--base", "stock_base", "--work-dir", "stock")
    command("test", "stock.py", "stock")
    assert tiny.load_weights("stock")["backbone.conv1.weight"].equal(weights["conv1.weight"])
    assert len(json.loads(Path("stock/predictions.json").read_text())) > 0
    assert str(project).encode() not in Path("stock/model.safetensors").read_bytes()
    assert b"resnext.pth, given by path" in Path("stock/model.safetensors").read_bytes()
