"""Filters for the deprecation warnings of the pinned OpenMMLab packages, which users cannot act on."""

import warnings


def silence_stack_warnings() -> None:
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, module=r"(mmengine|mmcv|mmdet|torch\.jit)\b")
    warnings.filterwarnings("ignore", message="Fail to import ``MultiScaleDeformableAttention``")
    # MMDetection's `with_cp`.
    warnings.filterwarnings(
        "ignore", message="torch.utils.checkpoint: the use_reentrant", module=r"(mmdet|mmcv|torch)\b"
    )
    # Python compiling mmdet's docstrings.
    warnings.filterwarnings(
        "ignore", message=".*invalid escape sequence", module=r".*[/\\]mm(det|cv|engine)[/\\]"
    )
    # DDP takes two equal layouts of a channels-last 1 x 1 kernel for different ones.
    warnings.filterwarnings(
        "ignore", message=r"(?s)Grad strides do not match .*sizes\(\) = \[\d+, \d+, 1, 1\]"
    )
