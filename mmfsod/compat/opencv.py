"""mmcv requires `opencv-python`, which links libGL, which slim servers lack."""

import importlib

from mmfsod.errors import UserError


def require_opencv() -> None:
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        raise UserError(
            f"OpenCV does not load ({error}). Run: pip uninstall -y opencv-python && "
            "pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error
