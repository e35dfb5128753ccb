"""A hook that shows the tests each rank's final weights, and can make one rank fail."""

import os
from pathlib import Path

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from mmfsod.errors import UserError
from mmfsod.models.backbones.weights import compute_tensor_checksum


@HOOKS.register_module()
class Watcher(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if batch_idx == 3 and os.environ.get("FAILING_RANK") == str(runner.rank):
            raise UserError("this rank alone has a problem")

    def after_train(self, runner):
        Path(runner.work_dir, f"rank{runner.rank}.sha256").write_text(
            compute_tensor_checksum(runner.detector.state_dict())
        )
