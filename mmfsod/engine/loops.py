"""The training loop. One iteration is one optimizer step, over one or more micro-batches."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.dist import broadcast, get_world_size
from mmengine.runner import IterBasedTrainLoop
from torch import Tensor

from mmfsod.data.training_set import Example
from mmfsod.engine.optim.schedulers import step_epoch_schedulers
from mmfsod.errors import UserError


def is_averaged(name: str) -> bool:
    """Return whether a logged value is a mean over micro-batches and ranks. The others are counts."""
    return "loss" in name or "acc" in name


class StepLoop(IterBasedTrainLoop):
    """Accumulates gradients over micro-batches, and can start at any step.

    Args:
        runner: A `FewShotRunner`.
        dataloader: A loader whose batch sampler is a `StepBatchSampler`.
        per_device: The images in a micro-batch.
        val_interval: The steps between validations, or None for no validation.
    """

    def __init__(
        self, runner: Any, dataloader: Any, per_device: int, val_interval: int | None = None
    ) -> None:
        # mmengine would open an iterator at once, and resume by loading and discarding every past batch.
        self._runner, self.dataloader, self.per_device = runner, dataloader, per_device
        self.batches = dataloader.batch_sampler
        self._max_iters, self._iter = self.batches.steps, 0
        self._max_epochs, self._epoch = 1, 0
        self.val_begin, self.val_interval = 1, val_interval
        self.stop_training = False

    def seek(self, step: int) -> None:
        self._iter = self.batches.first_step = step

    def is_validation_step(self, step: int) -> bool:
        return self.val_interval is not None and (step % self.val_interval == 0 or step == self._max_iters)

    def run(self) -> None:
        self.runner.call_hook("before_train")
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        for examples in () if self.stop_training else self.dataloader:
            if self.runner.has_external_hooks:
                self.runner.model.train()  # As in mmengine, a hook may leave it in evaluation mode.
            self.run_iter(examples)
            if self._iter % self.batches.epoch_steps == 0:
                step_epoch_schedulers(self.runner.param_schedulers)
            if self.is_validation_step(self._iter):
                self.runner.val_loop.run()
            self.runner.save_progress(self._iter)
            if self.stop_training:
                break
        self.runner.call_hook("after_train_epoch")
        self.runner.call_hook("after_train")

    def run_iter(self, examples: Sequence[Example]) -> None:
        self.runner.message_hub.update_info("iter", self._iter)
        self.runner.call_hook("before_train_iter", batch_idx=self._iter, data_batch=examples)
        try:
            outputs = self.accumulate_gradients(examples)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The device ran out of memory with batch.per_device={self.per_device}. Lower that, which "
                "keeps the total batch, or use --amp or smaller images."
            ) from error
        self.runner.optim_wrapper.step()
        self.runner.optim_wrapper.zero_grad()
        self.broadcast_norm_statistics()
        self.runner.call_hook("after_train_iter", batch_idx=self._iter, data_batch=examples, outputs=outputs)
        self._iter += 1

    def broadcast_norm_statistics(self) -> None:
        """Broadcast rank 0's running statistics once per step: ranks may run different numbers of passes."""
        if get_world_size() > 1:
            for module in self.runner.model.modules():
                if isinstance(module, torch.nn.BatchNorm2d) and module.training:
                    for statistic in module.buffers():
                        broadcast(statistic)

    def accumulate_gradients(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Run the step's passes, and return this rank's values for the log."""
        model, indices = self.runner.model, self.batches.get_rank_indices(self._iter)
        logged: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
        for start in range(0, len(examples), self.per_device):
            images, samples = zip(*examples[start : start + self.per_device], strict=True)
            has_images = bool(self.batches.shard)
            # DDP takes the mean over ranks.
            weight = has_images * len(images) / self.batches.total * get_world_size()
            is_last = start + self.per_device >= len(examples)
            torch.manual_seed(indices[start].seed)
            with nullcontext() if is_last else getattr(model, "no_sync", nullcontext)():
                loss, values = self.runner.detector.parse_losses(model(list(images), samples, mode="loss"))
                self.runner.optim_wrapper.backward(loss * weight)
            for name, value in values.items():
                logged[name] = logged[name] + value.detach() * (weight if is_averaged(name) else has_images)
        return dict(logged)
