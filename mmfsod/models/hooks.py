"""Hooks that run the measurements of `mmfsod.models.calibration` under MMDetection's runner."""

from itertools import islice
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import get_world_size
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from mmfsod.errors import UserError
from mmfsod.models import calibration


def unwrap_model(runner: Any) -> Any:
    """Return the runner's detector, without its distributed wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


class MeasurementHook(Hook):
    """The base class of hooks that pass over a dataset once.

    Args:
        dataloader: The config of the loader to measure on. The default is the runner's `train_dataloader`.
        max_images: Stop after about this many images, over all ranks.
    """

    priority = "ABOVE_NORMAL"  # Before EMAHook copies the model.

    def __init__(self, dataloader: dict[str, Any] | None = None, max_images: int | None = None) -> None:
        self.dataloader, self.max_images = dataloader, max_images

    def before_run(self, runner: Any) -> None:
        if not (self.dataloader or runner.cfg.get("train_dataloader")):
            raise UserError(
                f"{type(self).__name__} needs MMDetection's train_dataloader. mmfsod's commands take this "
                "measurement themselves: remove the hook from custom_hooks."
            )

    def iterate_batches(self, runner: Any) -> calibration.Batches:
        """Yield this rank's preprocessed images, one per batch, and then restore the training mode."""
        cfg = dict(self.dataloader or runner.cfg.train_dataloader, batch_size=1, batch_sampler=None)
        cfg.update(
            sampler=dict(type="DefaultSampler", shuffle=True, round_up=False), persistent_workers=False
        )
        limit, model = self.max_images and -(-self.max_images // get_world_size()), unwrap_model(runner)
        for data in islice(Runner.build_dataloader(cfg, seed=runner.seed), limit):
            data = model.data_preprocessor(data, False)
            yield data["inputs"], data["data_samples"]
        model.train()


@HOOKS.register_module()
class PrototypeHook(MeasurementHook):
    """Adds the training boxes to the prototypes of a `PrototypeScorer`, before the first step."""

    def before_train(self, runner: Any) -> None:
        if not getattr(model := unwrap_model(runner), "scorer", None):
            raise UserError("PrototypeHook needs a FewShotRCNN with model.roi_head.scorer.")
        if runner.iter == 0:
            calibration.update_prototypes(model, self.iterate_batches(runner))


@HOOKS.register_module()
class ObjectBankHook(MeasurementHook):
    """Fills the object bank of a `PrototypeScorer` after the last step, before the checkpoint is written."""

    def before_train(self, runner: Any) -> None:
        if not getattr(getattr(unwrap_model(runner), "scorer", None), "bank", None):
            raise UserError("ObjectBankHook needs a FewShotRCNN with model.roi_head.scorer.bank.")

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self.is_last_train_iter(runner):
            calibration.update_object_bank(unwrap_model(runner), self.iterate_batches(runner))


@HOOKS.register_module()
class OffsetStatisticsHook(MeasurementHook):
    """Measures the proposal offsets of the loaded base model, for a `PDCRoIHead`. Checkpoints store them.

    Args:
        dataloader: The config of a loader of the base classes' images, as the paper uses.
        max_images: The number of images to measure on.
        min_iou: The IoU with a ground-truth box from which a proposal counts.
    """

    def __init__(
        self, dataloader: dict[str, Any] | None = None, max_images: int | None = 500, min_iou: float = 0.7
    ) -> None:
        super().__init__(dataloader, max_images)
        self.min_iou = min_iou
        self.offsets: dict[str, Any] | None = None

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        self.offsets = checkpoint.get("meta", {}).get("offsets")

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"]["offsets"] = self.offsets

    def before_train(self, runner: Any) -> None:
        model = unwrap_model(runner)
        if not getattr(model.roi_head, "needs_offset_statistics", False):
            raise UserError("OffsetStatisticsHook needs a PDCRoIHead without sampling.std or half_width.")
        if runner.iter == 0 or not self.offsets:
            self.offsets = calibration.measure_offset_statistics(
                model, self.iterate_batches(runner), self.min_iou
            )
        if not self.offsets:
            raise UserError(
                f"No proposal reaches min_iou={self.min_iou}, so PDC has no offset statistics. "
                "Set load_from to a trained base model."
            )
        model.roi_head.set_offset_statistics(self.offsets["mean"], self.offsets["std"])
