"""Detecting a module that was enabled but never active, which would invalidate its ablation."""

import logging
from collections.abc import Mapping, Sequence

from torch import nn

# For each counter in the log: what a total of zero means, and the key that controls it.
ZERO_COUNT_CAUSES = {
    "contrast_rows": ("no RoI passed the gate of the RoI contrast", "roi_head.contrast.min_iou"),
    "rpn_contrast_rows": (
        "no anchor passed the gate of the objectness contrast",
        "rpn_head.contrast.min_iou",
    ),
    "pdc_contrast_rows": ("no box reached PDC's contrast", "roi_head.sampling.per_box"),
    "anchors_potential": ("no anchor was relabelled as a potential object", "rpn_head.potential_thr"),
}
logger = logging.getLogger(__name__)


def warn_about_inactive_modules(rpn_head: nn.Module, history: Sequence[Mapping[str, float]]) -> None:
    """Log a warning for each counter that is zero in every row of a finished run's log.

    Args:
        rpn_head: The detector's RPN head. A ternary one logs `anchors_potential` even if relabelling is off.
        history: The rows of `log.jsonl`.
    """
    for counter, (cause, key) in ZERO_COUNT_CAUSES.items():
        counts = [row[counter] for row in history if counter in row]
        is_enabled = counter != "anchors_potential" or getattr(rpn_head, "potential_thr", None) is not None
        if is_enabled and counts and not any(counts):
            logger.warning(
                "Warning: a module was inactive for the whole run: %s. Check model.%s.", cause, key
            )
