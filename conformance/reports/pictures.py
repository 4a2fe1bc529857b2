"""Pictures of where an array is zero, cut to a size that the HTML report can show."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from isolayer.conformance.checks.verdicts import ZeroPattern, zero_faults
from isolayer.conformance.oracle.targets import Target
from isolayer.spec.ir.values import Array

KINDS = ZERO, KEPT, LEAKED, VANISHED = range(4)
_ROWS, _COLUMNS, _MOST = 32, 64, 6


class Picture(NamedTuple):
    shape: tuple[int, ...]  # of the whole array, whose leading axes are stacked as rows
    corner: tuple[int, int]
    cells: Array

    @property
    def is_cut(self) -> bool:
        return self.cells.size < math.prod(self.shape)

    @property
    def has_fault(self) -> bool:
        return bool(self.cells.max() > KEPT)

    @property
    def interest(self) -> tuple[bool, bool, int]:
        return self.has_fault, bool(self.cells.min() < self.cells.max()), self.cells.size


def collect(pictures: dict[str, Picture], patterns: Mapping[str, ZeroPattern]) -> None:
    """Keeps the most telling picture of each array."""
    for name, (got, target) in patterns.items():
        picture = _picture(got, target)
        if name in pictures:
            pictures[name] = max(pictures[name], picture, key=lambda p: p.interest)
        elif len(pictures) < _MOST or (picture.has_fault and len(pictures) < 2 * _MOST):
            pictures[name] = picture


def _picture(got: Array, target: Target) -> Picture:
    cells = np.select([*zero_faults(got, target), got != 0], [LEAKED, VANISHED, KEPT], ZERO)
    cells = cells.reshape(-1, np.atleast_1d(got).shape[-1]).astype(np.uint8)
    row, column = map(int, np.unravel_index(np.argmax(cells > KEPT), cells.shape))
    top, left = row - row % _ROWS, column - column % _COLUMNS
    return Picture(got.shape, (top, left), cells[top : top + _ROWS, left : left + _COLUMNS].copy())
