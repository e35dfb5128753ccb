"""An mmengine registry imports any name that it does not know, and its caller then calls the result.

Names reach it not only as a `type`: `ConvModule(padding_mode="os.system", padding="...")` runs a command.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.registry import Registry

_PATCH_LOCK = threading.RLock()


@contextmanager
def validate_registry_lookups(validate: Callable[[str], None]) -> Iterator[None]:
    """Within the block, `validate` receives each name before any registry lookup, and may raise."""
    with _PATCH_LOCK:
        original = Registry.get

        def get(registry: Registry, key: str) -> Any:
            validate(key)
            return original(registry, key)

        Registry.get = get
        try:
            yield
        finally:
            Registry.get = original
