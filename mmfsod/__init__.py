"""Few-shot object detection on MMDetection."""

from typing import TYPE_CHECKING

from mmfsod.allocator import keep_freed_memory

if TYPE_CHECKING:
    from mmfsod.api import FewShotDetector

__version__ = "0.1.0"
__all__ = ["FewShotDetector", "__version__", "keep_freed_memory"]


def __getattr__(name: str) -> type[FewShotDetector]:
    """Import the API on first use, so that `import mmfsod` loads no torch."""
    if name != "FewShotDetector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mmfsod.api import FewShotDetector

    return FewShotDetector
