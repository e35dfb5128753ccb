"""glibc returns each freed tensor's memory to the kernel, so the next step page-faults on all of it."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Configure glibc to retain freed memory for reuse. This affects the whole process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)  # Never; a step can free more than the largest threshold, 2 GiB.
