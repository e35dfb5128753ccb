"""The hook that trains only the output rows of added classes."""

from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from mmfsod.models.hooks import unwrap_model


@HOOKS.register_module()
class KeepOldClasses(Hook):
    """Freezes the detector except for the output rows of the classes after the first `old`."""

    priority = "HIGHEST"  # The old rows must be restored before another hook writes a checkpoint.

    def __init__(self, old: int) -> None:
        self.old = old

    def before_train(self, runner: Any) -> None:
        model = unwrap_model(runner)
        head, class_count = model.roi_head.bbox_head, model.roi_head.bbox_head.num_classes
        rows = [(head.fc_cls, slice(self.old, class_count))]
        if not head.reg_class_agnostic:
            rows.append((head.fc_reg, slice(4 * self.old, 4 * class_count)))
        model.requires_grad_(False)
        self.layers = [
            (tensor.requires_grad_(), tensor.detach().clone(), new_rows)
            for layer, new_rows in rows
            for tensor in layer.parameters()
        ]

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        for module in unwrap_model(runner).modules():
            if getattr(module, "track_running_stats", False):
                module.eval()  # Running statistics change even without a gradient.

    @torch.no_grad()
    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        # Masking the gradient would leave weight decay to shrink the old rows.
        for tensor, initial, new_rows in self.layers:
            initial[new_rows] = tensor[new_rows]
            tensor.copy_(initial)
