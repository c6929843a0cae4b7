"""Keeping freed memory while a fit runs.

glibc hands large freed blocks back to the system, and a fit that makes many large tensors then spends up to half
of its time faulting them in again. docs/speed.md has the measurement.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_BLOCK = 2**25  # the most that glibc raises its own threshold to
_fits_running: list[None] = []


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """After the last fit, glibc's limits are those that it would itself have settled on after such blocks."""
    if not _IS_GLIBC:
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    mallopt(_M_TRIM_THRESHOLD, 16 * _LARGEST_BLOCK)
    _fits_running.append(None)
    try:
        yield
    finally:
        _fits_running.pop()
        if not _fits_running:
            mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)
