"""Code that runs before, during and after the training steps."""

from mmfsod.engine.hooks.keep_old_classes import KeepOldClasses
from mmfsod.engine.hooks.progress import ProgressHook

__all__ = ["KeepOldClasses", "ProgressHook"]
