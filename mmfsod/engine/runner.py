"""mmengine's runner, configured from a `RunConfig`."""

import hashlib
import json
import logging
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import get_dist_info, is_main_process
from mmengine.hooks import IterTimerHook, RuntimeInfoHook
from mmengine.runner import BaseLoop, Runner
from torch import Tensor, nn

from mmfsod.compat.distributed import wrap_distributed_model
from mmfsod.compat.scope import forward_mmengine_log, get_mmengine_logger
from mmfsod.config.schema import RunConfig
from mmfsod.config.values import ConfigValues
from mmfsod.data.loader import build_dataloader
from mmfsod.data.sampler import StepBatchSampler
from mmfsod.data.training_set import TrainingSet
from mmfsod.engine.hooks.compatibility import (
    get_runtime_state,
    is_external_hook,
    load_runtime_state,
    validate_hooks,
)
from mmfsod.engine.hooks.progress import ProgressHook
from mmfsod.engine.loops import StepLoop
from mmfsod.engine.optim.schedulers import (
    build_scheduler_configs,
    get_scheduler_state,
    needs_validation_metrics,
    replay_schedulers,
)
from mmfsod.engine.optim.validation import validate_custom_keys
from mmfsod.errors import UserError, describe_exception, wrap_build_errors
from mmfsod.models.backbones.weights import compute_tensor_checksum
from mmfsod.models.detectors.few_shot_rcnn import FewShotRCNN
from mmfsod.storage.checkpoint import decode_plain_data, encode_plain_data, save_checkpoint
from mmfsod.storage.filenames import CHECKPOINT_FILE
from mmfsod.storage.provenance import compute_images_checksum
from mmfsod.storage.run_directory import select_training_settings, validate_checkpoint_settings

logger = logging.getLogger(__name__)
# The keys that hooks see in a checkpoint, and that checkpoint.pt stores under its own names.
STANDARD_KEYS = ("state_dict", "optimizer", "param_schedulers")


class FewShotRunner(Runner):
    """A runner with gradient accumulation and exact resuming.

    Args:
        cfg: The run's config, with `work_dir` set.
        model: An initialized detector, on its device.
        dataset: The training examples.
        checkpoint: The content of checkpoint.pt to resume from, if any.
        build_val_loop: Returns the validation loop of a runner. It is required with `cfg.val_interval`.
        keep_models: Called with the runner after each checkpoint, to write the best and the last models.
    """

    def __init__(
        self,
        cfg: RunConfig,
        model: FewShotRCNN,
        dataset: TrainingSet,
        checkpoint: ConfigValues | None = None,
        build_val_loop: Callable[[Runner], BaseLoop] | None = None,
        keep_models: Callable[[FewShotRunner], None] | None = None,
    ) -> None:
        self.detector, self.records, self.checkpoint = model, dataset.records, checkpoint
        self.run_config, self.keep_models = cfg, keep_models
        self.history: list[dict[str, float]] = []
        self.has_external_hooks = False
        values = cfg.to_dict()  # A copy, because mmengine modifies the dicts that it receives.
        optim_wrapper = values["optim_wrapper"]
        validate_custom_keys((optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys", ()), model)
        validate_hooks(cfg.custom_hooks, build_val_loop is not None)
        if model.compute_dtype == torch.float16:
            optim_wrapper["type"] = "AmpOptimWrapper"  # For its loss scaling.
        batches = StepBatchSampler(
            dataset.records, cfg.batch.total, cfg.schedule.steps, cfg.train_seed, *get_dist_info()
        )
        name = uuid.uuid4().hex  # mmengine keeps loggers and hubs in global tables, by name.
        super().__init__(
            model,
            cfg.work_dir,
            train_dataloader=build_dataloader(dataset, batches, cfg.batch.workers),
            train_cfg=dict(type=StepLoop, per_device=cfg.batch.per_device, val_interval=cfg.val_interval),
            optim_wrapper=optim_wrapper,
            param_scheduler=build_scheduler_configs(cfg, batches.epoch_steps),
            default_hooks=dict.fromkeys(["runtime_info", "timer", "sampler_seed", "logger", "checkpoint"]),
            custom_hooks=[*values["custom_hooks"], ProgressHook(cfg.log_every)],
            resume=checkpoint is not None,
            log_processor=dict(by_epoch=False),
            visualizer=dict(
                type="mmengine.Visualizer", name=name, vis_backends=values["vis_backends"] or None
            ),
            default_scope="mmdet",
            randomness=dict(seed=cfg.train_seed),
            experiment_name=name,
        )
        self._experiment_name = cfg.recipe
        if self.has_external_hooks:
            self.cfg = Config(cfg.to_dict(), format_python_code=False)
        self._val_loop = build_val_loop(self) if build_val_loop else None

    def setup_env(self, env_cfg: ConfigValues) -> None:
        self._rank, self._world_size = get_dist_info()
        self._distributed = self._world_size > 1
        self._timestamp = "."  # mmengine would make a new log directory for each start of a run.

    def build_logger(self, *args: Any, **kwargs: Any) -> logging.Logger:
        return get_mmengine_logger()

    def wrap_model(self, model_wrapper_cfg: ConfigValues | None, model: nn.Module) -> nn.Module:
        return wrap_distributed_model(model)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        with wrap_build_errors("optim_wrapper"):
            return super().build_optim_wrapper(optim_wrapper)

    def build_visualizer(self, visualizer: Any = None) -> Any:
        with wrap_build_errors("vis_backends"):
            built = super().build_visualizer(visualizer)
            built.add_scalars({})  # Starts each backend now, and not at the first report.
            return built

    def register_custom_hooks(self, hooks: Any) -> None:
        default_hooks = set(self.hooks)
        with wrap_build_errors("custom_hooks"):
            super().register_custom_hooks(hooks)
        self.has_external_hooks = any(map(is_external_hook, set(self.hooks) - default_hooks))
        # They fill the message hub, which synchronizes with the device at each step.
        for hook_class in (RuntimeInfoHook, IterTimerHook) if self.has_external_hooks else ():
            if not any(isinstance(hook, hook_class) for hook in self.hooks):
                self.register_hook(hook_class())

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        try:
            with forward_mmengine_log() if self.has_external_hooks else nullcontext():
                super().call_hook(fn_name, **kwargs)
        except AssertionError as error:
            if fn_name not in ("before_run", "before_train"):  # Where hooks check their arguments.
                raise
            raise UserError(f"A hook of custom_hooks cannot run: {describe_exception(error)}") from error

    def scale_lr(self, optim_wrapper: Any, auto_scale_lr: Any = None) -> None:
        """mmengine would take the batch size of one forward pass, which ignores accumulation."""
        scaling, total = self.run_config.auto_scale_lr, self.run_config.batch.total
        if scaling and scaling.enable:
            ratio = total / (scaling.base_batch_size or total)
            message = "Learning rates are scaled by %g: batch.total is %d, auto_scale_lr.base_batch_size %s."
            logger.info(message, ratio, total, scaling.base_batch_size)
            for group in optim_wrapper.param_groups:
                group["lr"] *= ratio

    def build_param_scheduler(self, scheduler: Any) -> Any:
        with wrap_build_errors("param_scheduler"):
            schedulers = super().build_param_scheduler(scheduler)
        if self._val_loop is None and any(map(needs_validation_metrics, schedulers)):
            raise UserError("param_scheduler has a scheduler that needs validation. Set val_interval.")
        return schedulers

    def _log_env(self, env_cfg: ConfigValues) -> None:
        """Skipped: it starts compilers to ask for their versions."""

    def dump_config(self) -> None:
        """Skipped: the run's directory already holds the config."""

    def _init_model_weights(self) -> None:
        """Skipped: it would overwrite the pretrained or inherited weights."""

    @cached_property
    def input_checksums(self) -> dict[str, str]:
        """The checksums of the run's inputs that are neither in its config nor in its checkpoint."""
        labels = repr([(record.name, record.boxes) for record in self.records])
        frozen = self.detector.backbone.state_dict() if "backbone" in self.detector.frozen else {}
        return {
            "labels": hashlib.sha256(labels.encode()).hexdigest(),
            "images": compute_images_checksum(self.records),
            "backbone weights": compute_tensor_checksum(frozen),
        }

    def load_or_resume(self) -> None:
        if self.checkpoint is None:
            return
        for name, digest in self.input_checksums.items():
            if self.checkpoint["inputs"].get(name, digest) != digest:  # "images" is optional.
                raise UserError(
                    f"{self.work_dir} was started with other {name}. Restore them, or use a new directory."
                )
        validate_checkpoint_settings(self.checkpoint, self.run_config, Path(self.work_dir))
        self._load_checkpoint(self.checkpoint)
        self.checkpoint = None  # Frees its tensors.
        logger.info("resumed at step %d", self.iter)
        if self.keep_models and is_main_process():
            self.keep_models(self)  # A kill may have come between the checkpoint and these files.

    def _load_checkpoint(self, stored: ConfigValues) -> None:
        self.history = stored["history"]
        self.train_loop.seek(stored["step"])
        self.train_loop.stop_training = stored.get("is_stopped", False)
        checkpoint = decode_plain_data(stored.get("hooks", {"meta": self._get_meta()})) | {
            "state_dict": self.detector.state_dict() | stored["model"],
            "optimizer": stored["optimizer"],
            "param_schedulers": stored["schedulers"],
        }
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        self.load_weights(checkpoint["state_dict"])
        if "runtime" in stored:
            load_runtime_state(self, stored["runtime"])
        optimizer_state = checkpoint["optimizer"]
        if checkpoint["param_schedulers"] is None:  # The run is extended, and follows a new schedule.
            replay_schedulers(
                self.param_schedulers, self.iter, self.train_loop.batches.epoch_steps, self.history
            )
            moments = {key: value for key, value in (optimizer_state or {}).items() if "param" not in key}
            optimizer_state = self.optim_wrapper.state_dict() | moments
        else:
            for scheduler, state in zip(self.param_schedulers, checkpoint["param_schedulers"], strict=True):
                scheduler.load_state_dict(state)
        self.optim_wrapper.load_state_dict(optimizer_state)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Copy `weights` into the detector. A frozen backbone stays, as do the features cached from it."""
        for name, tensor in self.detector.state_dict().items():
            if name in weights and not self._is_frozen_backbone(name):
                tensor.copy_(weights[name])

    def get_model_weights(self) -> dict[str, Tensor]:
        """Return the state dict for a model file. `EMAHook` substitutes its averages."""
        state = self.detector.state_dict()
        weights = self._build_hook_checkpoint()["state_dict"] if self.has_external_hooks else state
        return {
            name: state[name] if self._is_frozen_backbone(name) else weights.get(name, state[name])
            for name in state
        }

    def is_last_step(self, step: int) -> bool:
        return step == self.max_iters or self.train_loop.stop_training

    def is_checkpoint_step(self, step: int) -> bool:
        if self.is_last_step(step):  # That checkpoint lets the run be extended exactly.
            return self.keep_models is not None
        return step % self.run_config.checkpoint_every == 0 or self.train_loop.is_validation_step(step)

    def save_progress(self, step: int) -> None:
        """Write the checkpoint and the kept models of `step`, if it has any."""
        if self.is_checkpoint_step(step) and is_main_process():
            self.write_checkpoint(step)
            if self.keep_models:
                self.keep_models(self)

    def write_checkpoint(self, step: int) -> None:
        """Write checkpoint.pt, without a frozen backbone: a resumed run loads that from its source."""
        checkpoint, state = self._build_hook_checkpoint(), self.detector.state_dict()
        content = {
            "step": step,
            "inputs": self.input_checksums,
            "settings": json.dumps(select_training_settings(self.run_config)),
            "model": {
                name: tensor
                for name, tensor in checkpoint["state_dict"].items()
                if not (self._is_frozen_backbone(name) and torch.equal(tensor, state[name]))
            },
            "optimizer": checkpoint["optimizer"],
            "schedulers": checkpoint["param_schedulers"],
            "history": self.history,
            "is_stopped": self.train_loop.stop_training,
        }
        if self.has_external_hooks:
            added = {key: value for key, value in checkpoint.items() if key not in STANDARD_KEYS}
            content |= {"hooks": encode_plain_data(added, "checkpoint"), "runtime": get_runtime_state(self)}
        try:
            save_checkpoint(Path(self.work_dir, CHECKPOINT_FILE), content)
        except OSError as error:
            logger.warning("The checkpoint of step %d was not written (%s). Training continues.", step, error)

    def _build_hook_checkpoint(self) -> ConfigValues:
        """Return the current state under mmengine's keys, after `before_save_checkpoint`."""
        checkpoint = {
            "meta": self._get_meta(),
            "state_dict": self.detector.state_dict(),
            "optimizer": self.optim_wrapper.state_dict(),
            "param_schedulers": [get_scheduler_state(scheduler) for scheduler in self.param_schedulers],
        }
        self.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        return checkpoint

    def _get_meta(self) -> ConfigValues:
        dataset_meta = {"classes": self.detector.classes}
        return dict(epoch=self.epoch, iter=self.iter, seed=self.seed, dataset_meta=dataset_meta)

    def _is_frozen_backbone(self, name: str) -> bool:
        return name.startswith("backbone.") and "backbone" in self.detector.frozen
