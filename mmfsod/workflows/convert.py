"""Conversion of MMDetection's Faster R-CNN checkpoints and imTED's released checkpoints to model files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from mmfsod import __version__
from mmfsod.config.loader import load_config, read_config_file
from mmfsod.config.values import ConfigValues, flatten_config
from mmfsod.errors import UserError
from mmfsod.files import compute_file_checksum
from mmfsod.models.backbones.weights import load_state_dict_strictly
from mmfsod.storage.allowlist import validate_model_config
from mmfsod.storage.builder import build_detector
from mmfsod.storage.filenames import MODEL_FILE
from mmfsod.storage.mmdet_checkpoint import parse_config_text, read_checkpoint
from mmfsod.storage.model_file import ModelInfo, save_model
from mmfsod.storage.run_directory import lock_run_directory

RECIPES = {"FasterRCNN": "tfa_r101_voc_base", "imTED": "imted_vit-s_voc_base"}
VIT_BY_WIDTH = {384: "vit_small_patch16_224", 768: "vit_base_patch16_224"}
IMTED_KEY_PREFIXES = {
    "backbone.fpn1.": "neck.resample.0.",
    "backbone.fpn2.": "neck.resample.1.",
    "backbone.": "backbone.vit.",
    "roi_head.mfm_factor": "roi_head.bbox_roi_extractor.modulator.gain",
    "roi_head.mfm_fc.": "roi_head.bbox_roi_extractor.modulator.lift.",
}
# Config keys that do not affect tensor shapes, with the values for which the converted model is equivalent.
SUPPORTED_VALUES: dict[str, list[Any]] = {
    "backbone.type": ["ResNet", "VisionTransformer"],
    "backbone.strides": [[1, 2, 2, 2]],
    "backbone.dilations": [[1, 1, 1, 1]],
    "backbone.conv_cfg.type": [],
    "backbone.with_fpn": [False],
    "neck.type": ["FPN", "SimpleFPN"],
    "neck.num_outs": [5],
    "neck.use_residual": [False],
    "neck.act_cfg.type": [],
    "neck.upsample_cfg.mode": ["nearest"],
    "rpn_head.anchor_generator.type": ["AnchorGenerator"],
    "rpn_head.anchor_generator.strides": [[4, 8, 16, 32, 64]],
    "rpn_head.bbox_coder.type": ["DeltaXYWHBBoxCoder"],
    "rpn_head.bbox_coder.target_means": [[0, 0, 0, 0]],
    "rpn_head.bbox_coder.target_stds": [[1, 1, 1, 1]],
    "roi_head.bbox_roi_extractor.type": ["SingleRoIExtractor"],
    "roi_head.bbox_roi_extractor.finest_scale": [56],
    "roi_head.bbox_roi_extractor.featmap_strides": [[4, 8, 16, 32], [16]],
    "roi_head.bbox_roi_extractor.roi_layer.type": ["RoIAlign"],
    "roi_head.bbox_roi_extractor.roi_layer.sampling_ratio": [0],
    "roi_head.bbox_roi_extractor.roi_layer.pool_mode": ["avg"],
    "roi_head.bbox_roi_extractor.roi_layer.aligned": [True],
    "roi_head.bbox_head.loss_cls.use_sigmoid": [False],
    "roi_head.bbox_head.bbox_coder.type": ["DeltaXYWHBBoxCoder"],
    "roi_head.bbox_head.bbox_coder.target_means": [[0, 0, 0, 0]],
    "roi_head.bbox_head.bbox_coder.target_stds": [[0.1, 0.1, 0.2, 0.2]],
    "test_cfg.rcnn.nms.type": ["nms"],
}


def convert(
    checkpoint: Path, output_directory: Path, config: Path | None = None, classes: Sequence[str] = ()
) -> Path:
    """Convert a checkpoint to a base model.

    Args:
        checkpoint: The MMDetection or imTED checkpoint.
        output_directory: The directory for model.safetensors, which must not exist yet.
        config: A config file to use instead of the config in the checkpoint.
        classes: Class names to use instead of those in the checkpoint.

    Returns:
        The path of the model file.
    """
    model_path = output_directory / MODEL_FILE
    with lock_run_directory(output_directory):
        if model_path.exists():
            raise UserError(f"{output_directory} holds a model already. Choose another --out, or delete it.")
        save_model(model_path, *_convert_checkpoint(checkpoint, config, classes))
    return model_path


def _convert_checkpoint(
    checkpoint: Path, config: Path | None, classes: Sequence[str]
) -> tuple[dict[str, Tensor], ModelInfo]:
    weights, meta = read_checkpoint(checkpoint)
    if config:
        source_config = json.loads(json.dumps(read_config_file(config), default=str))
    elif text := meta.get("cfg") or meta.get("config"):
        source_config = parse_config_text(text, checkpoint)
    else:
        raise UserError(f"{checkpoint} records no config. Give the file it was trained with as --config.")
    try:
        names = classes or meta.get("CLASSES") or meta.get("dataset_meta", {}).get("classes")
        if not names or len(set(names)) != len(names) or not all(isinstance(name, str) for name in names):
            raise UserError(f"{checkpoint} needs distinct class names. Give them, in order, as --classes.")
        info, weights = _convert_model(source_config, weights, list(names), checkpoint)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{checkpoint} does not match its config ({error!r}).") from error
    validate_model_config([info.model, info.test_size], checkpoint)
    model = build_detector(info.model, info.classes, checkpoint)
    load_state_dict_strictly(model, weights, f"{checkpoint} has layers that cannot be converted.")
    info.provenance = {
        "mmfsod": __version__,
        "stage": "base",
        "pretraining": f"that of the imported detector {checkpoint.name}",
        "converted_from": compute_file_checksum(checkpoint),
    }
    return model.state_dict(), info


def _convert_model(
    source_config: ConfigValues, weights: dict[str, Tensor], classes: list[str], source: Path
) -> tuple[ModelInfo, dict[str, Tensor]]:
    detector = source_config["model"]
    source_values = dict(flatten_config(detector))
    for key, allowed in {"type": list(RECIPES), **SUPPORTED_VALUES}.items():
        if key in source_values and source_values[key] not in allowed:
            raise UserError(
                f"{source} has model.{key} = {source_values[key]!r}. Only the stock ResNet-FPN "
                "Faster R-CNN and imTED can be converted."
            )
    if (class_count := len(weights["roi_head.bbox_head.fc_cls.weight"]) - 1) != len(classes):
        raise UserError(f"{source} has {class_count} classes but {len(classes)} names. Set --classes.")

    cfg = load_config(RECIPES[detector["type"]])
    model = cfg.to_dict()["model"]
    model["backbone"]["pretrained"] = None
    model["neck"]["out_channels"] = detector["neck"]["out_channels"]
    model["rpn_head"]["anchor_generator"] = detector["rpn_head"]["anchor_generator"].copy()
    del model["rpn_head"]["anchor_generator"]["strides"]
    head_keys = ("fc_out_channels", "reg_class_agnostic", "cls_predictor_cfg")
    _copy_keys(model["roi_head"]["bbox_head"], detector["roi_head"]["bbox_head"], *head_keys)
    for stage, target_config in model["test_cfg"].items():
        source_stage = (detector.get("test_cfg") or source_config["test_cfg"])[stage]
        _copy_keys(target_config, source_stage, *target_config)
        iou_threshold = source_stage.get("nms_thr") or target_config["nms"]["iou_threshold"]
        target_config["nms"] = {"iou_threshold": iou_threshold}
    if detector["type"] == "imTED":
        weights, stem_key = _convert_imted(model, detector, weights), "backbone.vit.patch_embed.proj.weight"
    else:
        stem_key = "backbone.conv1.weight"
        _copy_keys(model["backbone"], detector["backbone"], "depth", "style")
        model["backbone"]["width"] = len(weights[stem_key])

    normalization = detector.get("data_preprocessor") or source_config["img_norm_cfg"]
    model.update(mean=normalization["mean"], std=normalization["std"])
    if not normalization.get("bgr_to_rgb", normalization.get("to_rgb")):
        # The source model takes BGR and mmfsod reads RGB, so the stem's input channels are reversed.
        weights[stem_key] = weights[stem_key].flip(1)
        model.update(mean=model["mean"][::-1], std=model["std"][::-1])
    return ModelInfo(classes, model, _get_test_size(source_config) or dict(cfg.test_size)), weights


def _convert_imted(
    model: ConfigValues, detector: ConfigValues, weights: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Copy the sizes of the source `detector` into `model`, and return `weights` with mmfsod's keys."""
    encoder, decoder = detector["backbone"], detector["roi_head"]["bbox_head"]
    model["backbone"]["arch"] = VIT_BY_WIDTH.get(encoder["embed_dim"], VIT_BY_WIDTH[768])
    _copy_keys(model["backbone"]["overrides"], encoder, "embed_dim", "depth", "num_heads")
    sizes = dict(width=decoder["embed_dim"], depth=decoder["depth"], heads=decoder["num_heads"])
    model["roi_head"]["bbox_head"]["decoder"] = sizes
    model["roi_head"]["bbox_roi_extractor"]["modulator"] = "roi_head.mfm_factor" in weights
    if not (detector.get("roi_skip_fpn") or "roi_head.mfm_factor" in weights):
        raise ValueError("its RoI head reads the pyramid, not the encoder")

    def rename_key(name: str) -> str:
        prefix = next((prefix for prefix in IMTED_KEY_PREFIXES if name.startswith(prefix)), "")
        return IMTED_KEY_PREFIXES.get(prefix, "") + name.removeprefix(prefix)

    return {rename_key(name): tensor for name, tensor in weights.items()}


def _copy_keys(target_config: ConfigValues, source_config: ConfigValues, *keys: str) -> None:
    target_config.update({key: source_config[key] for key in keys if key in source_config})


def _get_test_size(source_config: ConfigValues) -> ConfigValues | None:
    for transform in source_config.get("test_pipeline", ()):
        if scale := transform.get("scale") or transform.get("img_scale"):
            return dict(long_side=max(scale), short_side=min(scale))
    return None
