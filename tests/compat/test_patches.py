import importlib
import platform
import subprocess
import sys
import warnings

import pytest
import tiny
import torch

from mmfsod.compat import mmcv_ops
from mmfsod.compat.config_bases import resolve_shipped_bases
from mmfsod.compat.opencv import require_opencv
from mmfsod.compat.quiet import silence_stack_warnings
from mmfsod.compat.registries import validate_registry_lookups
from mmfsod.compat.scope import get_mmengine_logger
from mmfsod.errors import UserError

# isort: split
import mmcv.ops
from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict
from mmengine.logging import print_log

requires_mmcv_lite = pytest.mark.skipif(
    not isinstance(sys.modules.get(mmcv_ops.EXTENSION_NAME), mmcv_ops.TorchvisionOps),
    reason="mmcv is compiled",
)


def build_stock_faster_rcnn_config():
    def build_stage_config(**thresholds):
        sampler = dict(type="RandomSampler", num=8, pos_fraction=0.5, add_gt_as_proposals=not thresholds)
        assigner = dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.3, **thresholds)
        return dict(assigner=assigner, sampler=sampler, pos_weight=-1, allowed_border=-1)

    strides, layer = [4, 8, 16, 32], dict(type="RoIAlign", output_size=7)
    return ConfigDict(
        type="FasterRCNN",
        data_preprocessor=dict(type="DetDataPreprocessor", mean=[128] * 3, std=[64] * 3, pad_size_divisor=32),
        backbone=dict(type="ResNet", depth=18, base_channels=4),
        neck=dict(type="FPN", in_channels=[4, 8, 16, 32], out_channels=4, num_outs=4),
        rpn_head=dict(
            type="RPNHead",
            in_channels=4,
            feat_channels=4,
            anchor_generator=dict(type="AnchorGenerator", scales=[4], ratios=[1], strides=strides),
        ),
        roi_head=dict(
            type="StandardRoIHead",
            bbox_roi_extractor=dict(
                type="SingleRoIExtractor", roi_layer=layer, out_channels=4, featmap_strides=strides
            ),
            bbox_head=dict(type="Shared2FCBBoxHead", in_channels=4, fc_out_channels=8, num_classes=2),
        ),
        train_cfg=dict(
            rpn=build_stage_config(min_pos_iou=0.1), rpn_proposal=tiny.PROPOSALS, rcnn=build_stage_config()
        ),
        test_cfg=tiny.MODEL["test_cfg"],
    )


def test_stock_faster_rcnn_under_mmcv_lite_trains_and_predicts(device):
    from mmengine.optim import OptimWrapper

    torch.manual_seed(0)
    model = MODELS.build(build_stock_faster_rcnn_config()).to(device)
    images, samples = tiny.build_batch([(0, 4, 4, 22, 20)], [(1, 8, 16, 40, 46)])
    before = model.neck.fpn_convs[0].conv.weight.clone()
    optimizer = OptimWrapper(torch.optim.SGD(model.parameters(), 0.01))
    assert model.train_step(dict(inputs=images, data_samples=samples), optimizer)["loss"].isfinite()
    assert not torch.equal(model.neck.fpn_convs[0].conv.weight, before)
    predictions = model.eval().test_step(dict(inputs=images, data_samples=samples))
    assert all(len(sample.pred_instances) for sample in predictions)


@pytest.mark.parametrize(("offset", "expected"), [(0, [1, 0]), (1, [1])])
def test_nms_with_offset_matches_mmcv(offset, expected, device):
    """The IoU is 2/6 as the boxes stand, and 6/12 with one pixel added to each side."""
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2]], device=device)
    assert mmcv.ops.nms(boxes, boxes.new_tensor([0.1, 0.9]), 0.4, offset)[1].tolist() == expected


@requires_mmcv_lite
def test_missing_op_error_names_compiled_mmcv():
    with pytest.raises(NotImplementedError, match="compiled mmcv"):
        mmcv.ops.nms_match(torch.ones(1, 5), 0.5)


def test_provide_mmcv_ops_with_compiled_mmcv_does_nothing(monkeypatch):
    monkeypatch.delitem(sys.modules, mmcv_ops.EXTENSION_NAME)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())
    mmcv_ops.provide_mmcv_ops()
    assert mmcv_ops.EXTENSION_NAME not in sys.modules


def test_require_opencv_import_failure_includes_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UserError, match="opencv-python-headless"):
        require_opencv()


def test_silence_stack_warnings_keeps_other_modules_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        silence_stack_warnings()
        for module in ("mmengine.optim", "mmdet.models", "mmdet_plugin", "mmfsod.ops"):
            warnings.warn_explicit(module, FutureWarning, "file.py", 1, module)
    assert [str(warning.message) for warning in caught] == ["mmdet_plugin", "mmfsod.ops"]


def test_mmengine_logger_emits_only_errors(monkeypatch):
    records = []
    monkeypatch.setattr(get_mmengine_logger().handlers[0], "emit", records.append)
    for level in (20, 30, 40):
        print_log("text", "current", level)
    assert [record.levelno for record in records] == [40]


def test_default_scope_resolves_mmdet_types():
    assert type(MODELS.parent.build(dict(type="L1Loss"))).__module__.startswith("mmdet.")


def test_resolve_shipped_bases_inherits_by_name(tmp_path):
    shipped = tiny.write_config(tmp_path / "shipped.py", a=dict(b=1, c=2))
    child = tiny.write_config(tmp_path / "own.py", _base_="mmfsod::name", a=dict(b=3))
    with resolve_shipped_bases({"name": shipped}.get):
        assert Config.fromfile(child, lazy_import=False).to_dict() == dict(a=dict(b=3, c=2))


def test_validate_registry_lookups_applies_only_within_block():
    names = []
    with validate_registry_lookups(names.append):
        MODELS.build(
            dict(type="ConvModule", in_channels=1, out_channels=1, kernel_size=1, padding_mode="reflect")
        )
    MODELS.get("FPN")
    assert {"ConvModule", "reflect"} <= set(names) and "FPN" not in names


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it concerns glibc alone")
def test_keep_freed_memory_reduces_page_faults():
    script = """
import importlib.util, resource, sys
spec = importlib.util.spec_from_file_location("allocator", sys.argv[1])
spec.loader.exec_module(allocator := importlib.util.module_from_spec(spec))
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 50_000_000
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
baseline = [faults(), faults()][1]
allocator.keep_freed_memory()
print(baseline, [faults(), faults()][1])
"""
    file = importlib.util.find_spec("mmfsod.allocator").origin
    baseline, patched = map(int, subprocess.check_output([sys.executable, "-c", script, file]).split())
    assert patched <= baseline // 10
