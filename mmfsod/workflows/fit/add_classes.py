"""Adding classes to a model without its training images: only the new classes' output rows are trained."""

from pathlib import Path

from mmfsod.config.schema import RunConfig, drop_unknown_keys
from mmfsod.data.records import LabelSet
from mmfsod.engine.hooks import KeepOldClasses
from mmfsod.errors import UserError
from mmfsod.storage.model_file import ModelInfo


def build_add_classes_config(
    cfg: RunConfig, labels: LabelSet, path: Path, old_info: ModelInfo
) -> tuple[RunConfig, LabelSet]:
    """Derive the config that extends the model at `path`, which `old_info` describes.

    Returns:
        A config with `cfg`'s schedule and the old model's network, and `labels` with the old classes first.
    """
    new_classes = [name for name in labels.classes if name not in old_info.classes]
    if not new_classes:
        raise UserError(
            f"The data has no class to add: {path} knows {', '.join(old_info.classes)}. "
            "To improve those, run fit again on all your images."
        )
    overrides = drop_unknown_keys({"model": old_info.model}) | {
        "recipe": old_info.provenance.get("recipe", cfg.recipe),
        "base_model": path,
        "model.frozen": ["backbone", "neck", "rpn_head"],
        "model.previous_class_counts": [
            *old_info.model.get("previous_class_counts", ()),
            len(old_info.classes),
        ],
        "inherit": dict(classes=True, reset=[]),
        "test_size": old_info.test_size,
        "score_thr": old_info.score_thr,
        "train_pipeline": [dict(type="ResizeTo", **old_info.test_size), dict(type="RandomFlip", prob=0.5)],
        "feature_cache": cfg.to_dict()["feature_cache"] if old_info.hub_backbone else None,
        "custom_hooks": [dict(type=KeepOldClasses.__name__, old=len(old_info.classes))],
    }
    return cfg.replace(overrides), LabelSet((*old_info.classes, *new_classes), labels.records)
