"""timm's and MMDetection's backbones, at tiny sizes and with random weights."""

import copy

import pytest
import timm
import tiny
import torch
from safetensors.torch import save_file
from small_systems import SMALL_TIMM_MODELS
from stock import OBJECTS

from mmfsod.config.loader import load_config
from mmfsod.errors import UserError
from mmfsod.models import TimmBackbone
from mmfsod.storage.builder import build_detector

VIT = dict(embed_dim=24, depth=3, num_heads=2)
TIMM_MODELS = {
    **SMALL_TIMM_MODELS,
    "resnet50d": dict(layers=(1, 1, 1, 1), channels=(8, 8, 8, 8), stem_width=8),
    "resnext50_32x4d": dict(layers=(1, 1, 1, 1), channels=(16, 16, 16, 16), cardinality=2),
    "mobilenetv3_small_050": {},
    "eva02_tiny_patch14_224": VIT,
    "deit3_small_patch16_224": VIT,
    "vit_small_patch14_reg4_dinov2": VIT,
    "vit_small_patch16_dinov3": VIT,
}
VITS = [arch for arch, overrides in TIMM_MODELS.items() if overrides is VIT]
BACKBONES = {
    **{
        arch: dict(type="TimmBackbone", arch=arch, overrides=overrides)
        for arch, overrides in TIMM_MODELS.items()
    },
    **{f"{arch}-vit": dict(type="ViTBackbone", arch=arch, overrides=VIT, like_imted=True) for arch in VITS},
    "imted": dict(type="ViTBackbone", arch="vit_tiny_patch16_224", overrides=VIT, like_imted=True),
    "ResNetBackbone": dict(type="ResNetBackbone", depth=18, width=8, frozen_stages=-1),
    "ResNeXt": dict(type="ResNeXt", depth=50, base_channels=8, groups=2, base_width=32),
    "SwinTransformer": dict(
        type="SwinTransformer", embed_dims=8, depths=(2, 1, 1, 1), num_heads=(1, 1, 1, 1)
    ),
}


def build_model(name, **arguments):
    backbone = BACKBONES[name] | arguments
    is_vit = backbone.get("overrides") is VIT
    neck = (
        dict(type="SimplePyramid", out_channels=8) if is_vit else dict(type="FPN", out_channels=8, num_outs=5)
    )
    torch.manual_seed(0)
    model = build_detector(tiny.build_model_config({"backbone": backbone, "neck": neck}), tiny.COLORS)
    model.init_weights()
    model.move_to_device(torch.device("cpu"), "float32")
    return model.train()


def compute_gradients(model):
    """Return the backbone's gradients, and the number of elements that the forward pass saved."""
    sizes = []
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        losses = model(*tiny.build_batch(*OBJECTS, size=(70, 100)), mode="loss")
    sum(value for name, value in losses.items() if "loss" in name).backward()
    return {name: p.grad for name, p in model.backbone.named_parameters() if p.requires_grad}, sum(sizes)


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_trains_all_parameters_and_with_cp_saves_memory(name, tmp_path):
    model = build_model(name)
    gradients, saved_count = compute_gradients(model)
    assert gradients and all(
        gradient is not None and gradient.isfinite().all() for gradient in gradients.values()
    )
    checkpointed, checkpointed_count = compute_gradients(build_model(name, with_cp=True))
    torch.testing.assert_close(checkpointed, gradients, atol=1e-4, rtol=1e-3)
    assert checkpointed_count < saved_count

    side = 8 * model.size_divisor
    maps = model.extract_feat(tiny.build_batch([], size=(side // 2, side))[0])
    assert [side / level.shape[3] for level in maps] == model.layout.pyramid_strides
    assert maps.backbone.shape[1] == model.layout.backbone_channels
    (tmp_path / "model").touch()
    overrides = {"backbone": BACKBONES[name], "neck": dict(type="FPN", out_channels=8, num_outs=4)}
    assert (
        build_detector(tiny.build_model_config(overrides), "ab", tmp_path / "model").layout[2:]
        == model.layout[2:]
    )


@pytest.mark.parametrize("name", [name for name in BACKBONES if name not in ("ResNeXt", "SwinTransformer")])
def test_frozen_stages_freeze_growing_prefixes(name):
    trained = [
        {
            key
            for key, p in build_model(name, frozen_stages=count).backbone.named_parameters()
            if p.requires_grad
        }
        for count in (-1, 0, 1)
    ]
    assert trained[0] > trained[1] > trained[2] != set()
    with pytest.raises(UserError, match="frozen_stages"):
        build_model(name, frozen_stages=9)


@pytest.mark.parametrize("name", [*TIMM_MODELS, *(f"{arch}-vit" for arch in VITS)])
@torch.no_grad()
def test_pretrained_file_gives_timms_features_and_missing_tensor_raises(name, tmp_path):
    arch, path = BACKBONES[name]["arch"], tmp_path / "model.safetensors"
    torch.manual_seed(1)
    reference = timm.create_model(arch, **TIMM_MODELS[arch]).eval()
    for parameter in reference.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    save_file(weights := reference.state_dict(), path)
    is_vit = name.endswith("-vit")
    arguments = dict(like_imted=False) if is_vit else dict(normalize_outputs=False)
    backbone = build_model(name, pretrained=str(path), **arguments).backbone.eval()
    images = torch.randn(1, *reference.pretrained_cfg["input_size"])
    expected = reference.forward_intermediates(images, indices=1, norm=is_vit, intermediates_only=True)
    torch.testing.assert_close(backbone(images)[-1], expected[-1], atol=1e-4, rtol=1e-4)

    del weights[list(weights)[len(weights) // 2]]
    save_file({key: value for key, value in weights.items() if "num_batches" not in key}, path)
    with pytest.raises(UserError, match="do not fit"):
        build_model(name, pretrained=str(path))


def test_timm_backbone_file_of_deeper_model_raises(tmp_path):
    deeper = timm.create_model("convnext_tiny", dims=(8, 8, 16, 16), depths=(1, 1, 3, 1))
    save_file(deeper.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"stages\.2\.blocks\.2"):
        build_model("convnext_tiny", pretrained=str(tmp_path))


@torch.no_grad()
def test_timm_backbone_with_fixed_input_size_pads_and_rejects_larger_images():
    backbone = TimmBackbone("beit_base_patch16_224", overrides=VIT | dict(img_size=64))
    assert backbone(torch.zeros(1, 3, 32, 48))[0].shape == (1, 24, 2, 3)
    with pytest.raises(UserError, match="img_size"):
        backbone(torch.zeros(1, 3, 32, 80))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(dict(arch="convnext_tiny", overrides={}), "TimmBackbone"), (dict(arch="vit_tiny"), "timm.list_models")],
)
def test_vit_backbone_other_architecture_error_includes_hint(arguments, message):
    with pytest.raises(UserError, match=message):
        build_model("imted", **arguments)


def test_load_config_timm_backbone_gets_normalization_of_its_weights():
    backbone = dict(type="TimmBackbone", arch="convnext_base", pretrained="timm/convnext_base.clip_laion2b")
    model = load_config("htrpn_r18_voc_base", {"model.backbone": backbone}).model
    assert model["mean"] == pytest.approx([122.77, 116.75, 104.09], abs=0.01)


@torch.no_grad()
def test_folded_kernels_after_weight_swap_and_mode_switch_are_recomputed():
    """EMAHook swaps the weights through `.data`."""
    backbone, images = build_model("ResNetBackbone").backbone.eval(), torch.randn(1, 3, 32, 32)
    backbone(images)
    backbone.conv1.weight.data.mul_(2)
    torch.testing.assert_close(backbone.eval()(images), copy.deepcopy(backbone)(images), atol=0, rtol=0)
