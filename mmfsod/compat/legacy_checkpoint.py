"""torch refuses its pre-1.6 file format under `weights_only`, but mmcv 1.x and the papers' code wrote it.

Such a file is five pickles (magic number, protocol, system, content, storage keys), then each storage as an
8-byte element count and its data.
"""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}
# The first pickle, after its two-byte protocol header and any frame header.
MAGIC_NUMBER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[2:]


def is_legacy_file(path: Path) -> bool:
    """Whether `path` is in the pre-1.6 format."""
    with path.open("rb") as file:
        return MAGIC_NUMBER in file.read(32)


def load_torch_file(path: Path, allowed_globals: Mapping[str, Any] | None = None) -> Any:
    """Load a `torch.save` file in the zip or the pre-1.6 format, without running code from it.

    Args:
        path: The file.
        allowed_globals: Replacements for pickled globals beyond tensors and plain data, by qualified name.

    Returns:
        The saved object, with its tensors on the CPU.
    """
    allowed_globals = allowed_globals or {}
    if is_legacy_file(path):
        with path.open("rb") as file:
            return _LegacyReader(file, path.stat().st_size, allowed_globals).read_content()
    with torch.serialization.safe_globals([(value, name) for name, value in allowed_globals.items()]):
        return torch.load(path, map_location="cpu", weights_only=True)


class _LegacyReader:
    def __init__(self, file: BinaryIO, file_size: int, allowed_globals: Mapping[str, Any]) -> None:
        self.file, self.remaining_bytes = file, file_size
        self.storages: dict[str, Tensor] = {}
        self.globals = {
            "collections.OrderedDict": OrderedDict,
            "_codecs.encode": lambda text, encoding: text.encode("latin-1"),  # Protocol 2's form of bytes.
            "torch._utils._rebuild_tensor": _rebuild_tensor,
            "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *unused: tensor,
            **{f"torch.{name}": dtype for name, dtype in STORAGE_DTYPES.items()},
            **allowed_globals,
        }

    def read_content(self) -> Any:
        *_, content, keys = (_RestrictedUnpickler(self).load() for _ in range(5))
        if set(keys) != self.storages.keys():
            raise pickle.UnpicklingError("the storage keys do not match the tensors")
        for key in keys:
            self.file.read(8)
            buffer = self.storages[key].view(torch.uint8).numpy()
            if self.file.readinto(buffer) != buffer.size:  # type: ignore[attr-defined]
                raise EOFError(f"storage {key} is truncated")
        return content

    def get_storage(self, dtype: torch.dtype, key: str, element_count: int) -> Tensor:
        if key not in self.storages:
            self.remaining_bytes -= element_count * dtype.itemsize
            if self.remaining_bytes < 0:
                raise EOFError("the storages are larger than the file")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key]


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, reader: _LegacyReader) -> None:
        super().__init__(reader.file, encoding="latin-1")
        self.reader = reader

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if qualified_name not in self.reader.globals:
            raise pickle.UnpicklingError(f"{qualified_name} is not a tensor or plain data")
        return self.reader.globals[qualified_name]

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _, element_count, view = identifier
        storage = self.reader.get_storage(dtype, key, element_count)
        return storage if view is None else storage.narrow(0, *view[1:])


def _rebuild_tensor(storage: Tensor, offset: int, size: Any, stride: Any, *unused: Any) -> Tensor:
    return storage.as_strided(size, stride, storage.storage_offset() + offset)
