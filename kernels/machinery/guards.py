"""Arrays between guard bands and full of poison, which show a stray or a missing write."""

import numpy as np

from isolayer.kernels.machinery.bound import LaunchError, Layout
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.values import Array

_BAND = 1 << 16  # bytes
_POISON = 0xFF  # which is NaN in every float, and no bool
_INT_POISON = 0xA5  # -1 would be a likely result


class StrayAccessError(LaunchError):
    """A kernel went outside an array, wrote to an input, or left an output unwritten."""


class GuardedArray:
    def __init__(self, layout: Layout, name: str) -> None:
        self.layout, self.name, self.itemsize = layout, name, np.dtype(layout.dtype).itemsize
        self.bytes = self.itemsize * layout.size
        self._poison = _POISON if layout.is_float else _INT_POISON
        self._memory = np.full(self.bytes + 2 * _BAND, self._poison, np.uint8)
        self._own = self._memory[_BAND:-_BAND]
        self.array = self._own.view(layout.dtype).reshape(layout.shape)
        self.address = self._memory.ctypes.data + _BAND

    def __str__(self) -> str:
        return f"{self.name} ({self.layout.dtype}{show(self.layout.shape)})"

    def entry(self, offset: int) -> str:
        return show(map(int, np.unravel_index(offset, self.layout.shape)))

    def check_bands(self) -> None:
        for side, band in (("before", self._memory[:_BAND]), ("after", self._memory[-_BAND:])):
            if (band != self._poison).any():
                raise StrayAccessError(f"it writes {side} {self}")

    def check_unchanged(self, array: Array) -> None:
        before = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if (changed := np.flatnonzero(self._own != before)).size:
            at = self.entry(changed[0] // self.itemsize)
            raise StrayAccessError(f"it writes to {at} of {self}, which is an input")

    def check_written(self, is_written: Array | None = None) -> None:
        """With no record of the writes, an entry that still holds the poison was not written."""
        if is_written is None:
            is_written = (self._own.reshape(-1, self.itemsize) != self._poison).any(1)
        if (missed := np.flatnonzero(~is_written)).size:
            count = f"{missed.size} of {self.layout.size} entries"
            raise StrayAccessError(f"it never writes {self.entry(missed[0])} of {self}: {count}")
