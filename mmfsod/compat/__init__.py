"""Workarounds for the OpenMMLab stack. Import this package before mmcv, mmengine or mmdet."""

from mmfsod.compat.mmcv_ops import patch_mmcv_detection, provide_mmcv_ops
from mmfsod.compat.opencv import require_opencv
from mmfsod.compat.quiet import silence_stack_warnings

silence_stack_warnings()
require_opencv()
provide_mmcv_ops()
patch_mmcv_detection()

from mmfsod.compat.checkpoint_loader import register_checkpoint_loader  # noqa: E402
from mmfsod.compat.scope import enter_mmdet_scope  # noqa: E402

enter_mmdet_scope()
register_checkpoint_loader()
