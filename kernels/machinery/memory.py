"""Host memory for a kernel's outputs."""

import ctypes
import functools
import math
import mmap
from typing import Any

import numpy as np

from isolayer.kernels.machinery.bound import Layout
from isolayer.spec.ir.values import Array

_HUGE_PAGES_FROM = 4 << 20  # bytes, as in NumPy


def aligned_empty(layout: Layout) -> Array:
    """An array that a framework can adopt without a copy, since it starts on a 64-byte line."""
    size = math.prod(layout.shape) * np.dtype(layout.dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(layout.dtype).reshape(layout.shape)


@functools.cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def ask_for_huge_pages(array: Array) -> None:
    """A large output comes fresh from the system, and small pages take longer than the kernel."""
    if array.nbytes >= _HUGE_PAGES_FROM and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        skipped = -array.ctypes.data % mmap.PAGESIZE
        whole = (array.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(array.ctypes.data + skipped, whole, advice)
