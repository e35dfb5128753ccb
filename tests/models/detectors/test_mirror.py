import pytest
import tiny
import torch

from mmfsod.errors import UserError
from mmfsod.models.structures import FeatureMaps


def build_detector(mirror, device="cpu", **rcnn):
    test_cfg = tiny.build_model_config()["test_cfg"]
    test_cfg["rcnn"].update(rcnn)
    return tiny.build_tiny_detector({"test_cfg": dict(test_cfg, mirror=mirror)}, device).eval()


def detect_on_map(model, map_):
    sizes = map_.new_tensor([[map_.shape[3], map_.shape[2]]]) * model.layout.backbone_stride
    return tiny.detect(model, [None], FeatureMaps(tuple(model.neck([map_])), map_, sizes))[0]


def flip_boxes(boxes, width):
    return torch.tensor([width, 0, width, 0]).to(boxes) + boxes[:, [2, 1, 0, 3]] * boxes.new_tensor(
        [-1, 1, -1, 1]
    )


@torch.no_grad()
def test_mirror_without_nms_gives_union_of_both_views(device):
    no_suppression = dict(nms=dict(iou_threshold=1.0), max_per_img=1000)
    baseline, both = (build_detector(mirror, device, **no_suppression) for mirror in (False, True))
    (map_,) = baseline.extract_backbone_maps(tiny.build_batch([])[0])
    upright, (boxes, *rest) = detect_on_map(baseline, map_), detect_on_map(baseline, map_.flip(3))
    boxes, scores, labels = map(torch.cat, zip(upright, (flip_boxes(boxes, 64), *rest), strict=True))
    order = scores.argsort(descending=True)
    assert 0 < len(upright[0]) < len(order)
    torch.testing.assert_close(detect_on_map(both, map_), (boxes[order], scores[order], labels[order]))


@torch.no_grad()
def test_mirror_on_padded_batch_keeps_boxes_inside_image():
    images = [tiny.build_batch([], size=size)[0][0] for size in ((45, 27), (30, 61))]
    for image, (boxes, _, _) in zip(
        images, tiny.detect(build_detector(True, max_per_img=1000), images), strict=True
    ):
        assert len(boxes) and boxes.min() >= 0 and (boxes[:, 2:] > boxes[:, :2]).all()
        assert boxes[:, 2].max() <= image.shape[2] and boxes[:, 3].max() <= image.shape[1]


def test_mirror_with_multi_level_backbone_raises():
    resnet = {
        "backbone": dict(type="ResNetBackbone", depth=18, width=8),
        "neck": dict(type="FPN", out_channels=8, num_outs=5),
    }
    with pytest.raises(UserError, match="mirror needs a backbone with one map"):
        tiny.build_tiny_detector(
            resnet | {"test_cfg": dict(tiny.build_model_config()["test_cfg"], mirror=True)}
        )
