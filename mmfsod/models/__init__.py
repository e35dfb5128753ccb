"""The detector and its modules. Importing this package registers them with MMDetection."""

# ruff: noqa: F403
import mmfsod.compat  # noqa: F401
from mmfsod.models import backbones, dense_heads, detectors, losses, necks, roi_heads, task_modules
from mmfsod.models.backbones import *
from mmfsod.models.dense_heads import *
from mmfsod.models.detectors import *
from mmfsod.models.hooks import ObjectBankHook, OffsetStatisticsHook, PrototypeHook
from mmfsod.models.losses import *
from mmfsod.models.necks import *
from mmfsod.models.roi_heads import *
from mmfsod.models.task_modules import *

__all__ = [*backbones.__all__, *dense_heads.__all__, *detectors.__all__, *losses.__all__]
__all__ += [*necks.__all__, *roi_heads.__all__, *task_modules.__all__]
__all__ += ["ObjectBankHook", "OffsetStatisticsHook", "PrototypeHook"]
