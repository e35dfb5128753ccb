"""`load_from`: starting a base stage from the weights of another model."""

import logging
from pathlib import Path

from mmfsod.data.benchmarks import Benchmark
from mmfsod.engine.transfer import transfer_base_weights
from mmfsod.errors import UserError
from mmfsod.models.backbones.weights import compute_tensor_checksum
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.storage.model_file import ModelInfo, load_model

logger = logging.getLogger(__name__)


def validate_no_novel_classes(path: Path, loaded: ModelInfo, benchmark: Benchmark) -> None:
    """Raise `UserError` if the model at `path` has learned one of the benchmark's novel classes."""
    if leaked := [name for name in benchmark.novel_classes if name in loaded.classes]:
        raise UserError(
            f"load_from {path} was trained on the novel classes {', '.join(leaked)}, whose labels must not "
            "reach a base stage. Give a model without them."
        )


def load_matching_weights(model: FewShotRCNN, info: ModelInfo, path: Path) -> None:
    """Copy each tensor of a model file that has the name and shape of one in `model`, and name the others.

    Args:
        model: An initialized detector. The rows of its output layers are matched by class name.
        info: Its description, which stops referring to a hub's backbone if that is replaced.
        path: The model file.
    """
    source = load_model(path)[0]
    state, stored = model.state_dict(), source.state_dict()
    class_layers = (".fc_cls.", ".fc_reg.", ".scorer.class_")

    def is_matching(name: str) -> bool:
        first_axis = int(source.classes != model.classes and any(layer in name for layer in class_layers))
        return name in stored and stored[name].shape[first_axis:] == state[name].shape[first_axis:]

    skipped = [name for name in state if not is_matching(name)]
    if len(skipped) == len(state):
        raise UserError(f"load_from {path} has no tensor that fits this model. Give one of the same recipe.")
    matching = {name: stored[name] for name in state.keys() - skipped}
    transfer_base_weights(model, matching, source.classes, skipped, path)
    logger.info("Loaded %d of %d tensors from %s.", len(matching), len(state), path)
    if skipped:
        modules = dict.fromkeys(name.rpartition(".")[0] for name in skipped)
        logger.warning("Warning: these keep their initial weights: %s.", ", ".join(modules))
    if (
        info.hub_backbone
        and compute_tensor_checksum(model.backbone.state_dict()) != info.hub_backbone["sha256"]
    ):
        info.hub_backbone = None
