"""Makes the C library treat arrays of all sizes alike, for a comparison of two sizes."""

import contextlib
import ctypes

_M_MMAP_THRESHOLD = -3


def use_fresh_pages() -> None:
    """For every array of a megabyte or more, from now on.

    By default glibc reuses freed blocks of up to 32 MB and maps larger ones anew. So only the
    larger of two sizes would pay for page faults, even in the frameworks' own ops.
    """
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
