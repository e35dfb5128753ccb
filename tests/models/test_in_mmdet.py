"""mmfsod's modules inside MMDetection's FasterRCNN, runner and inferencer."""

import json

import pytest
import stock
import tiny
import torch

# isort: split
from mmdet.apis import DetInferencer
from mmengine.logging import MessageHub, MMLogger
from mmengine.runner import Runner
from safetensors.torch import save_file

from mmfsod.config.recipes import CONFIG_DIRECTORY, list_recipes
from mmfsod.errors import UserError
from mmfsod.models import BatchedRandomSampler, ResNetBackbone, ViTBackbone

CONFIGS = sorted(path.stem for path in (CONFIG_DIRECTORY / "mmdet").glob("*.py"))
HIERARCHICAL = {"train_cfg.rpn.sampler": dict(type="HierarchicalSampler", num=40, pos_fraction=0)}


@pytest.fixture(autouse=True)
def restore_global_instances(monkeypatch):
    """A runner's logger and message hub would stay the current ones in later tests."""
    for manager in (MMLogger, MessageHub):
        monkeypatch.setattr(manager, "_instance_dict", manager._instance_dict.copy())


def test_hierarchical_sampler_in_stock_rpn_samples_equal_negatives_per_level():
    model = stock.build_faster_rcnn(HIERARCHICAL)
    stock.run_model(model, size=(256, 256))
    for result in model.rpn_head._raw_positive_infos["sampling_results"]:
        sides = (result.neg_priors[:, 2:] - result.neg_priors[:, :2]).prod(1).sqrt().round()
        assert dict(
            zip(*(t.tolist() for t in sides.unique(return_counts=True)), strict=True)
        ) == dict.fromkeys([32, 64, 128, 256, 512], 8)


def test_hierarchical_sampler_in_stock_rpn_with_ambiguous_sizes_raises():
    model = stock.build_faster_rcnn(HIERARCHICAL | {"rpn_head.anchor_generator.scales": [4, 8]})
    with pytest.raises(UserError, match="two levels"):
        stock.run_model(model)


def test_sampler_subclass_draw_negatives_applies_in_stock_head():
    class FirstNegatives(BatchedRandomSampler):
        def draw_negatives(self, negative, requested_count, level_sizes):
            return negative.byte().argmax(1, keepdim=True), negative.any(1, keepdim=True)

    model = stock.build_faster_rcnn({"train_cfg.rpn.sampler.type": FirstNegatives})
    stock.run_model(model)
    assert [len(result.neg_inds) for result in model.rpn_head._raw_positive_infos["sampling_results"]] == [
        1,
        1,
    ]


def test_ternary_head_in_stock_detector_works_only_without_threshold():
    ternary = {"rpn_head.type": "TernaryRPNHead", "rpn_head.contrast": dict(type="ContrastiveHead")}
    with pytest.raises(UserError, match="FewShotRCNN"):
        stock.run_model(stock.build_faster_rcnn(ternary))
    model = stock.build_faster_rcnn(ternary | {"rpn_head.potential_thr": None})
    losses = stock.run_model(model)
    assert (
        losses["anchors_active"] > 0 and losses["anchors_potential"] == 0 and losses["loss_rpn_contrast"] > 0
    )
    assert all(len(sample.pred_instances) for sample in stock.run_model(model.eval(), "predict"))


@pytest.mark.parametrize("roi_head", ["BatchedRoIHead", "StandardRoIHead"])
def test_ternary_head_in_few_shot_rcnn_relabels_at_low_threshold(roi_head):
    overrides = {"type": "FewShotRCNN", "roi_head.type": roi_head, "rpn_head.type": "TernaryRPNHead"}
    counts = [
        stock.run_model(stock.build_faster_rcnn(overrides | {"rpn_head.potential_thr": threshold}))[
            "anchors_potential"
        ]
        for threshold in (0.001, 0.999)
    ]
    assert counts[0] > 0 and counts[1] == 0


def test_pdc_head_in_stock_detector_adds_losses_that_train_the_box_head():
    model = stock.build_faster_rcnn(name="pdc_r50_fpn_1x_coco")
    losses = stock.run_model(model)
    for name in ("loss_pdc_cls", "loss_pdc_bbox", "loss_pdc_contrast"):
        layer = model.roi_head.bbox_head.shared_fcs[0]
        assert torch.autograd.grad(losses[name], layer.weight, retain_graph=True)[0].any()


@pytest.mark.parametrize(
    "overrides",
    [
        {"type": "FewShotRCNN"},
        {"rpn_head.type": "BatchedRPNHead"},
        {"roi_head.type": "BatchedRoIHead"},
        {
            "roi_head.bbox_roi_extractor": dict(
                type="PyramidRoIExtractor", out_channels=8, featmap_strides=[4, 8, 16, 32]
            )
        },
    ],
    ids=str,
)
@torch.no_grad()
def test_replacing_one_stock_module_preserves_predictions(overrides):
    reference, model = stock.build_faster_rcnn().eval(), stock.build_faster_rcnn(overrides).eval()
    model.load_state_dict(reference.state_dict())
    for actual, expected in zip(*(stock.run_model(m, "predict") for m in (model, reference)), strict=True):
        assert len(expected.pred_instances) == 100
        torch.testing.assert_close(actual.pred_instances.scores, expected.pred_instances.scores)
        torch.testing.assert_close(actual.pred_instances.bboxes.sum(0), expected.pred_instances.bboxes.sum(0))
    torch.testing.assert_close(
        *(stock.run_model(m, "tensor") for m in (model, reference)), atol=1e-3, rtol=1e-3
    )


@torch.no_grad()
def test_few_shot_rcnn_default_preprocessor_on_bgr_matches_rgb_list():
    model, (images, samples) = tiny.build_tiny_detector().eval(), tiny.build_batch([], size=(45, 61))
    (sample,) = model.test_step(dict(inputs=[images[0].flip(0)], data_samples=samples))
    torch.testing.assert_close(
        sample.pred_instances.bboxes, tiny.detect(model, images)[0][0], atol=1e-3, rtol=0
    )


def test_backbone_extractor_behind_stock_neck_error_names_few_shot_rcnn():
    extractor = dict(type="BackboneRoIExtractor", out_channels=8, featmap_strides=[32])
    with pytest.raises(UserError, match="FewShotRCNN"):
        stock.run_model(stock.build_faster_rcnn({"roi_head.bbox_roi_extractor": extractor}))


@pytest.mark.parametrize("name", ["_base_/faster_rcnn", "imted_vit-s_1x_coco"])
def test_init_weights_in_stock_detector_loads_pretrained_file(name, tmp_path):
    source = stock.build_faster_rcnn(name=name).backbone
    assert isinstance(source, ResNetBackbone | ViTBackbone)
    weights = {
        key: torch.ones_like(value) * 2 for key, value in getattr(source, "vit", source).state_dict().items()
    }
    save_file(weights, tmp_path / "weights.safetensors")
    model = stock.build_faster_rcnn({"backbone.pretrained": str(tmp_path / "weights.safetensors")}, name)
    model.init_weights()
    torch.testing.assert_close(getattr(model.backbone, "vit", model.backbone).state_dict(), weights)
    with pytest.raises(UserError, match="do not exist"):
        stock.build_faster_rcnn({"backbone.pretrained": str(tmp_path / "missing.pth")}, name).init_weights()


def prepare_run(cfg, root, tmp_path):
    """Point `cfg` at four images of the COCO directory `root`, at a small size."""
    cfg.work_dir, cfg.log_level, cfg.train_cfg.max_epochs = str(tmp_path / "run"), "ERROR", 1
    cfg.randomness, cfg.experiment_name = dict(seed=0), tmp_path.name
    cfg.visualizer.name = tmp_path.name  # mmengine reuses the instance of a name.
    cfg.default_hooks.logger = dict(type="LoggerHook", interval=1)
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.num_workers = 0
        loader.dataset.update(data_root=str(root), indices=4)
        next(step for step in loader.dataset.pipeline if step.type == "Resize").scale = (128, 96)
    cfg.val_evaluator.ann_file = str(root / "annotations/instances_val2017.json")
    return cfg


@pytest.mark.parametrize("name", CONFIGS)
def test_config_trains_under_stock_runner_and_opens_in_inferencer(name, real_data, tmp_path):
    assert name not in list_recipes()
    cfg = prepare_run(stock.load_small_config(name), real_data / "coco-mini", tmp_path)
    runner = Runner.from_cfg(cfg)
    model = runner.train().eval()
    (log,) = (tmp_path / "run").rglob("scalars.json")
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    expected = {"htrpn": "loss_rpn_contrast", "pdc": "loss_pdc_cls", "imted": "loss_bbox"}[name.split("_")[0]]
    assert rows[0][expected] > 0 and "coco/bbox_mAP" in rows[-1]

    batch = next(iter(runner.val_dataloader))
    with torch.no_grad():
        (sample,) = model.test_step(batch)
    inferencer = DetInferencer(cfg, str(tmp_path / "run/epoch_1.pth"), device="cpu", show_progress=False)
    (prediction,) = inferencer(sample.img_path)["predictions"]
    assert len(prediction["scores"]) == 100
    assert prediction["scores"] == pytest.approx(sample.pred_instances.scores.tolist(), abs=1e-4)


def test_offset_hook_measures_once_and_restores_on_resume(real_data, tmp_path):
    cfg = stock.load_small_config("pdc_r50_fpn_1x_coco", {"roi_head.sampling.std": None})
    cfg = prepare_run(cfg, real_data / "coco-mini", tmp_path)
    cfg.custom_hooks = [dict(type="OffsetStatisticsHook", min_iou=0.05), dict(type="EMAHook")]
    cfg.train_cfg.val_interval = 9
    measured = Runner.from_cfg(cfg).train().roi_head.offset_sampler.std
    assert min(measured) > 0
    cfg.resume, cfg.train_cfg.max_epochs, cfg.experiment_name = True, 2, "resumed"
    runner = Runner.from_cfg(cfg)
    assert runner.train().roi_head.offset_sampler.std == measured
    assert len(runner.message_hub.get_scalar("train/loss").data[0]) == runner.iter


def test_prototype_hooks_fill_the_scorer_under_stock_runner(real_data, tmp_path):
    cfg = prepare_run(stock.load_small_config("htrpn_r50_fpn_1x_coco"), real_data / "coco-mini", tmp_path)
    scorer = dict(type="PrototypeScorer", bank=dict(size=4))
    overrides = {
        "frozen": ["backbone"],
        "roi_head.scorer": scorer,
        "roi_head.bbox_head.reg_class_agnostic": True,
    }
    cfg.model = tiny.build_model_config(overrides | {"roi_head.bbox_head.num_classes": 80})
    cfg.custom_hooks = [dict(type="PrototypeHook"), dict(type="ObjectBankHook")]
    runner = Runner.from_cfg(cfg)
    with pytest.raises(UserError, match="PrototypeHook"):
        runner.model.test_step(next(iter(runner.val_dataloader)))
    runner.train()
    state = DetInferencer(cfg, str(tmp_path / "run/epoch_1.pth"), device="cpu").model.state_dict()
    box_count = sum(len(example["data_samples"].gt_instances) for example in runner.train_dataloader.dataset)
    assert state["roi_head.scorer.class_counts"].sum() == box_count
    assert state["roi_head.scorer.bank.features"].any()
