"""The product with a list of connections, in Triton.

The rows are transposed first, so that a connection reads its feature of them from one place.
"""

import math

import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.machinery.groups.gpu import group_of, grouping
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tiles import read, write
from isolayer.kernels.machinery.tilings import TILINGS

FEATURES = tl.constexpr(16)  # or connections, of one program


@triton.jit
def _tile(rows, ROWS: tl.constexpr):
    """The program's features and rows."""
    program, bands = tl.program_id(0).to(tl.int64), (tl.cast(rows, tl.int64) + ROWS - 1) // ROWS
    feature = program // bands * FEATURES + tl.arange(0, FEATURES)[:, None]
    return feature, program % bands * ROWS + tl.arange(0, ROWS)[None, :]


@triton.jit
def _zeros(like, ROWS: tl.constexpr):
    wide: tl.constexpr = tl.float64 if like.dtype.element_ty == tl.float64 else tl.float32
    return tl.zeros((FEATURES, ROWS), wide)


@triton.jit
def transpose_rows(x, transposed, rows, width, ROWS: tl.constexpr):
    feature, row = _tile(rows, ROWS)
    exists = (feature < width) & (row < rows)
    entries = tl.load(x + row * width + feature, mask=exists)
    tl.store(transposed + feature * rows + row, entries, mask=exists)


@triton.jit
def sum_connections(
    transposed, values, others, starts, order, y, rows, n_other, n_own, ROWS: tl.constexpr
):
    """At each turn, each of the program's features takes its next connection."""
    own, row = _tile(rows, ROWS)
    at = tl.load(starts + own, mask=own < n_own, other=0).to(tl.int64)
    end = tl.load(starts + own + 1, mask=own < n_own, other=0).to(tl.int64)
    total, turns = _zeros(y, ROWS), tl.max(end - at)
    while turns > 0:
        connection = tl.load(order + at, mask=at < end, other=0).to(tl.int64)
        other = group_of(others, connection, at < end, n_other)
        inputs = read(transposed + other * rows + row, (other < n_other) & (row < rows))
        total += read(values + connection, other < n_other) * inputs
        at += 1
        turns -= 1
    write(y + row * n_own + own, total, (own < n_own) & (row < rows))


@triton.jit
def gradient_of_values(
    inputs, upstream, sources, targets, of_values, rows, n_in, n_out, count, ROWS: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * FEATURES + tl.arange(0, FEATURES)[:, None]
    source, target = (
        group_of(sources, at, at < count, n_in),
        group_of(targets, at, at < count, n_out),
    )
    total, first = _zeros(of_values, ROWS), tl.zeros((), tl.int64)
    while first < rows:
        row = first + tl.arange(0, ROWS)[None, :]
        exists = (source < n_in) & (target < n_out) & (row < rows)
        given = read(inputs + source * rows + row, exists)
        total += given * read(upstream + target * rows + row, exists)
        first += ROWS
    write(of_values + at, tl.sum(total, 1, keep_dims=True), at < count)


class _Launches(list[Launch]):
    """Those of one pass. A tiling's block is a program's most rows."""

    def __init__(self, name: str, x: Layout) -> None:
        block, self._warps = TILINGS[name]
        self._rows = math.prod(x.shape[:-1])
        self._block = min(power_of_two(self._rows), block)
        self._bands = triton.cdiv(self._rows, self._block)

    def add(self, function: object, grid: int, arrays: list[Layout], **sizes: int) -> None:
        constants = {"rows": self._rows, "ROWS": self._block, **sizes}
        self.append(Launch(function, grid, constants, arrays=arrays, num_warps=self._warps))

    def _grid(self, x: Layout) -> int:
        return self._bands * triton.cdiv(x.shape[-1], FEATURES.value)

    def transposed(self, x: Layout) -> Layout:
        scratch = Layout((x.shape[-1], self._rows), x.dtype)
        self.add(transpose_rows, self._grid(x), [x, scratch], width=x.shape[-1])
        return scratch

    def multiply(
        self, inputs: Layout, values: Layout, others: Layout, own: Layout, y: Layout
    ) -> None:
        launches, starts, order = grouping(own, y.shape[-1], self._warps)
        self.extend(launches)
        arrays = [inputs, values, others, starts, order, y]
        self.add(sum_connections, self._grid(y), arrays, n_other=inputs.shape[0], n_own=y.shape[-1])


def launch(x: Layout, values: Layout, rows: Layout, columns: Layout, y: Layout) -> list[Launch]:
    launches = _Launches("sparse_matmul", x)
    launches.multiply(launches.transposed(x), values, rows, columns, y)
    return launches


def launch_backward(*arrays: Layout) -> list[Launch]:
    x, values, rows, columns, upstream, of_x, of_values = arrays
    launches = _Launches("sparse_matmul backward", x)
    inputs, cotangents = launches.transposed(x), launches.transposed(upstream)
    launches.multiply(cotangents, values, columns, rows, of_x)
    launches.add(
        gradient_of_values,
        triton.cdiv(values.size, FEATURES.value),
        [inputs, cotangents, rows, columns, of_values],
        n_in=x.shape[-1],
        n_out=upstream.shape[-1],
        count=values.size,
    )
    return launches
