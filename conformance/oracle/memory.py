"""Gives freed memory back to the system, where the next bulky case would not reuse it."""

import contextlib
import ctypes
import gc
import sys


def release() -> None:
    gc.collect()  # a model is full of cycles
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc hoards
            ctypes.CDLL(None).malloc_trim(0)
