"""A bounded store of feature maps on disk, which any number of runs may share."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from torch import Tensor

from mmfsod.files import atomic_path

SUFFIX = ".features"
CRC_BYTES = 4


def get_default_cache_directory() -> Path:
    return Path(os.environ.get("MMFSOD_CACHE") or Path.home() / ".cache" / "mmfsod") / "features"


class FeatureCache:
    """An LRU cache of at most `max_gb` in `directory`. A corrupt, evicted or unwritable entry is a miss."""

    def __init__(self, directory: Path | None = None, max_gb: float = 20) -> None:
        self.directory = Path(directory or get_default_cache_directory())
        self.max_bytes = int(max_gb * 1e9)
        self._free_bytes = 0  # Bytes that may be written before the directory is scanned again.

    def get(self, key: str) -> tuple[Tensor, ...] | None:
        path = self.directory / f"{key}{SUFFIX}"
        try:
            content = path.read_bytes()
        except OSError:
            return None
        payload = content[CRC_BYTES:]
        if content[:CRC_BYTES] != _compute_crc(key, payload):
            return None
        with suppress(OSError):
            os.utime(path)
        maps = safetensors.torch.load(payload)
        return tuple(maps[str(level)].permute(0, 3, 1, 2) for level in range(len(maps)))

    def put(self, key: str, maps: Sequence[Tensor]) -> None:
        payload = safetensors.torch.save(
            {str(level): map_.permute(0, 2, 3, 1).contiguous() for level, map_ in enumerate(maps)}
        )
        size = CRC_BYTES + len(payload)
        if size > self.max_bytes:
            return
        with suppress(OSError):
            if size > self._free_bytes:
                self._evict_entries(max(size, self.max_bytes // 20))
            self._free_bytes -= size
            with atomic_path(self.directory / f"{key}{SUFFIX}", durable=False) as partial:
                partial.write_bytes(_compute_crc(key, payload) + payload)

    def _evict_entries(self, free_bytes: int) -> None:
        """Evict the least recently used entries until `free_bytes` are free. Other runs may write too."""
        entries = []
        for path in self.directory.glob(f"*{SUFFIX}"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        total_bytes = 0
        for _, size, path in sorted(entries, reverse=True):
            total_bytes += size
            if total_bytes > self.max_bytes - free_bytes:
                path.unlink(missing_ok=True)
        self._free_bytes = free_bytes


def _compute_crc(key: str, payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(CRC_BYTES, "little")
