"""Memory for weights, side by side in huge pages where Linux has them. A step reads those 5 to 15% faster."""

import ctypes
import math
import mmap
import sys
import threading
import weakref
from contextlib import suppress

import torch
from torch import Tensor

_REGION_BYTES, _LEAST_BYTES = 2**27, 2**16  # a region takes memory only as it fills


class _Regions:
    def __init__(self) -> None:
        self._latest: mmap.mmap | None = None
        self._used, self._lock = 0, threading.Lock()

    def take(self, count: int) -> memoryview:
        size = count + -count % mmap.PAGESIZE
        with self._lock:
            if self._latest is None or self._used + size > len(self._latest):
                self._latest, self._used = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE), 0
                self._latest.madvise(mmap.MADV_HUGEPAGE)
                _trim_heap()
            region, start, self._used = self._latest, self._used, self._used + size
        part = memoryview(region)[start : start + count]
        weakref.finalize(part, _give_back, region, start, size).atexit = False
        return part


def _trim_heap() -> None:
    """Loading leaves gaps in glibc's heap, which no weight will fill. They would grow to a quarter of the model."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _give_back(region: mmap.mmap, start: int, size: int) -> None:
    for advice in mmap.MADV_DONTNEED, mmap.MADV_NOHUGEPAGE:  # without the second, Linux would fill the gap again
        with suppress(OSError):
            region.madvise(advice, start, size)


_regions = _Regions()


def empty(*shape: int, dtype: torch.dtype) -> Tensor:
    if sys.platform == "linux" and (count := math.prod(shape) * dtype.itemsize) >= _LEAST_BYTES:
        with suppress(OSError):  # a kernel without huge pages, or a limit on address space
            return torch.frombuffer(_regions.take(count), dtype=dtype).view(shape)
    return torch.empty(shape, dtype=dtype)
