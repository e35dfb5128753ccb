"""Python 3.14 starts processes by forkserver, which runs the user's script again in each loader worker."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

# Forked workers start at once and inherit every registered transform. Fork is unsafe on macOS.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


@contextmanager
def skip_main_module_in_workers() -> Iterator[None]:
    """Processes started within the block do not import `__main__`, so a script needs no guard."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        with warnings.catch_warnings():
            # The other threads are torch's and tqdm's, whose locks a worker does not take.
            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
            yield
    finally:
        sys.modules["__main__"] = main_module
