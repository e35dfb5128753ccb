"""Progress bars."""

import sys
from collections.abc import Iterable

from mmengine.dist import is_main_process
from tqdm import tqdm


def track_progress[Item](items: Iterable[Item], title: str, unit: str = "image") -> Iterable[Item]:
    """Wrap `items` in a progress bar on the main process. It appears after 3 s; a log gets one per minute."""
    interval = 0.2 if sys.stderr.isatty() else 60
    disable = not is_main_process()
    return tqdm(items, title, unit=unit, delay=3, mininterval=interval, maxinterval=60, disable=disable)
