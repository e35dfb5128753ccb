import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_systems import CLASSES, shrink_config, write_synthetic_labels

import mmfsod.models  # noqa: F401  # isort: skip
import timm
from mmdet.models.backbones import ResNet
from safetensors.torch import save_file

from mmfsod.config.loader import load_config
from mmfsod.engine.initialization import initialize_model
from mmfsod.engine.train import train
from mmfsod.errors import UserError
from mmfsod.models.backbones.resnet import ResNetBackbone
from mmfsod.models.backbones.vit import ViTBackbone
from mmfsod.models.backbones.weights import find_weights
from mmfsod.models.roi_heads.bbox_heads.mae_decoder import MAEDecoderHead
from mmfsod.storage.model_file import read_model_info

MAE = "facebook/vit-mae-base"


@settings(max_examples=5)
@given(st.sampled_from([(18, "pytorch"), (50, "pytorch"), (50, "caffe")]), st.integers(0, 100))
def test_resnet_folded_batch_norm_matches_reference(variant, seed):
    torch.manual_seed(seed)
    depth, style = variant
    reference = ResNet(
        depth, base_channels=8, style=style, frozen_stages=1, norm_cfg=dict(type="BN", requires_grad=False)
    )
    for name, tensor in reference.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.5, 0.5)))
    folded = ResNetBackbone(depth, width=8, style=style)
    folded.load_state_dict(reference.state_dict())
    images, results = torch.randn(2, 3, 32, 64, dtype=torch.float64), []
    for model in (reference, folded):
        model.double().train()
        maps = model(images)
        sum(map_.square().mean() for map_ in maps).backward()
        results.append((maps, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}))
    torch.testing.assert_close(*results)
    assert [map_.shape[1] for map_ in maps] == folded.out_channels


def test_resnet_with_timm_weights_matches_timm(tmp_path):
    reference = timm.create_model("resnet18", zero_init_last=False).eval()
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    backbone = ResNetBackbone(18, str(tmp_path))
    backbone.load_pretrained()
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(backbone(images)[-1], reference.forward_features(images), atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_mae_activations_match_transformers():
    try:
        weights = find_weights(MAE)
    except UserError as error:
        pytest.skip(str(error))
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    # The hub's config states an epsilon of 1e-12, but MAE was trained with 1e-6.
    config = ViTMAEConfig(mask_ratio=0.0, layer_norm_eps=1e-6)
    reference = ViTMAEForPreTraining.from_pretrained(weights.parent, config=config).eval()
    encoder = ViTBackbone("vit_base_patch16_224", MAE, final_norm=False, like_imted=True).eval()
    head = MAEDecoderHead(in_channels=768, roi_feat_size=14).eval()
    head.pretrained = MAE
    encoder.load_pretrained()
    head.load_pretrained()

    activations = {}
    for name, module in {
        "encoded": reference.vit.layernorm,
        "reference output": reference.decoder.decoder_norm,
        "head input": head.decoder_blocks,
    }.items():
        module.register_forward_pre_hook(lambda _, inputs, name=name: activations.update({name: inputs[0]}))
    reference.decoder.decoder_layers[0].register_forward_pre_hook(
        lambda _, x: activations.update(tokens=x[0])
    )
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    reference(images, noise=torch.arange(196.0)[None])

    (features,) = encoder(images)
    head(features)
    close = dict(atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(features.flatten(2).mT, activations["encoded"][:, 1:], **close)
    torch.testing.assert_close(activations["head input"], activations["tokens"][:, 1:], **close)
    # The reference decoder also reads the class token, so it is included here.
    torch.testing.assert_close(
        head.decoder_blocks(activations["tokens"]), activations["reference output"], **close
    )


@pytest.fixture
def original_mae(tmp_path):
    """A config that starts from a small file with the names and nesting of MAE's own."""
    encoder = timm.create_model("vit_small_patch16_224", embed_dim=32, depth=2, num_heads=2, num_classes=0)
    tensors = encoder.state_dict() | {
        "mask_token": torch.empty(1, 1, 16),
        "decoder_pos_embed": torch.empty(1, 197, 16),
    }
    blocks = torch.nn.Sequential(*(timm.models.vision_transformer.Block(16, 2, qkv_bias=True) for _ in "ab"))
    for name, module in {
        "decoder_embed": torch.nn.Linear(32, 16),
        "decoder_blocks": blocks,
        "decoder_norm": torch.nn.LayerNorm(16),
        "decoder_pred": torch.nn.Linear(16, 768),
    }.items():
        tensors |= module.state_dict(prefix=f"{name}.")
    tensors = {name: torch.randn(tensor.shape) / 10 for name, tensor in tensors.items()}
    cfg = shrink_config(load_config("imted_vit-s_voc_base", {"work_dir": str(tmp_path / "run")}))
    cfg = cfg.replace({"model.backbone.pretrained": tmp_path / "mae_vit_small_800e.pth"})
    torch.save({"model": tensors}, cfg.model["backbone"]["pretrained"])
    return cfg, tensors


def test_original_mae_file_initializes_encoder_and_decoder(original_mae, tmp_path):
    cfg, tensors = original_mae
    model, _ = initialize_model(cfg, CLASSES, None)
    loaded = model.backbone.vit.state_dict() | model.roi_head.bbox_head.state_dict()
    assert {name.split(".")[0] for name in tensors.keys() - loaded.keys()} == {
        "mask_token",
        "decoder_norm",
        "decoder_pred",
    }
    assert {name.split(".")[0] for name in loaded.keys() - tensors.keys()} == {
        "decoder_box_norm",
        "fc_cls",
        "fc_reg",
    }
    assert all(loaded[name].equal(tensors[name]) for name in loaded.keys() & tensors.keys())
    pretraining = read_model_info(train(cfg, write_synthetic_labels(tmp_path))).provenance["pretraining"]
    assert (
        "mae_vit_small_800e.pth" in pretraining
        and "DINO" not in pretraining
        and str(tmp_path) not in pretraining
    )


def test_provenance_with_random_weights_states_no_pretraining(original_mae, tmp_path):
    cfg, _ = original_mae
    remark = "DINO ViT-S and no pretrained decoder, not the papers' MAE"
    cfg = cfg.replace({"model.backbone.pretrained": None, "pretraining": remark})
    assert read_model_info(train(cfg, write_synthetic_labels(tmp_path))).provenance["pretraining"] == "none"


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("blocks.1.mlp.fc1.bias", "fc1.bias"),
        ("decoder_blocks.1.norm2.", "norm2"),
        ("norm.", "norm.weight"),
        ("decoder_", "_full"),
    ],
)
def test_mae_file_missing_tensor_raises(original_mae, dropped, message):
    cfg, tensors = original_mae
    remaining = {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped)}
    torch.save({"model": remaining}, cfg.model["backbone"]["pretrained"])
    with pytest.raises(UserError, match=message):
        initialize_model(cfg, CLASSES, None)


def test_fresh_decoder_ignores_pretrained_decoder(original_mae):
    cfg, tensors = original_mae
    cfg = cfg.replace({"model.roi_head.bbox_head.fresh_decoder": True})
    head = initialize_model(cfg, CLASSES, None)[0].roi_head.bbox_head
    assert head.norm.weight.equal(tensors["norm.weight"])
    assert not head.decoder_embed.weight.equal(tensors["decoder_embed.weight"])
