"""Whether freed memory stays in the process, where the next step or batch finds it."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each step would fault them in again."""
    _set({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1})


@contextmanager
def freed_memory(kept: bool) -> Iterator[None]:
    """Unless it is `kept`, each large block goes back at once, and the heap cannot fragment."""
    keep_freed_memory() if kept else _set({_MMAP_THRESHOLD: 1 << 20})
    try:
        yield
    finally:
        # glibc no longer adapts the thresholds, so leave them at the most that it would choose.
        _set({_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20})


def _set(options: dict[int, int]) -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, value in options.items():
            mallopt(option, value)
