"""The softmax of segments in Triton.

The rows are sorted, and a program reduces some columns of one segment into a table. A last launch
goes through the entries as they lie in memory. A spare row keeps the table from being empty.
"""

import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.machinery.groups.gpu import group_of, grouping
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tiles import read, write
from isolayer.kernels.machinery.tilings import TILINGS

ROWS = tl.constexpr(32)  # of a segment at a time


@triton.jit
def _tile(order, first, end, column, WIDTH: tl.constexpr):
    """The offsets of a segment's next rows, and which of them exist."""
    place = first + tl.arange(0, ROWS)[:, None]
    row = tl.load(order + place, mask=place < end, other=0).to(tl.int64)
    return row * WIDTH + column, (place < end) & (column < WIDTH)


@triton.jit
def reduce_segments(
    x, upstream, starts, order, peaks, totals, count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    """Backward, `x` is the result and there are no peaks."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(tl.int64)
    group, column = program // ACROSS, program % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = tl.load(starts + group).to(tl.int64)
    end = tl.load(starts + group + 1, mask=group < count, other=0).to(tl.int64)
    total = tl.zeros((ROWS, COLUMNS), totals.dtype.element_ty)
    if peaks is not None:
        first, largest = start, total - float("inf")
        while first < end:
            at, inside = _tile(order, first, end, column, WIDTH)
            scores = read(x + at, inside)
            largest = tl.where(inside & (scores > largest), scores, largest)
            first += ROWS
        peak = tl.max(largest, 0, keep_dims=True)
        tl.store(peaks + group * WIDTH + column, peak, mask=column < WIDTH)
    while start < end:
        at, inside = _tile(order, start, end, column, WIDTH)
        if peaks is not None:
            total += tl.where(inside, tl.exp(read(x + at, inside) - peak), 0)
        else:
            total += read(x + at, inside) * read(upstream + at, inside)
        start += ROWS
    tl.store(totals + group * WIDTH + column, tl.sum(total, 0, keep_dims=True), mask=column < WIDTH)


@triton.jit
def finish_entries(
    x, upstream, ids, peaks, totals, out, count, entries, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    group = group_of(ids, at // WIDTH, at < entries, count)
    cell, is_kept = group * WIDTH + at % WIDTH, group < count
    own, total = read(x + at, is_kept), read(totals + cell, is_kept)
    if peaks is not None:
        found = tl.exp(own - read(peaks + cell, is_kept)) / total
    else:
        found = own * (read(upstream + at, is_kept) - total)
    write(out + at, tl.where(is_kept, found, 0), at < entries)


def softmax_launches(
    name: str, x: Layout, upstream: Layout | None, ids: Layout, out: Layout, count: int
) -> list[Launch]:
    """A tiling's block is the entries of a tile."""
    (block, warps), width = TILINGS[name], x.shape[1]
    launches, starts, order = grouping(ids, count, warps)
    totals = Layout((count + 1, width), "float64" if x.dtype == "float64" else "float32")
    peaks = Layout(*totals) if upstream is None else None
    columns = min(power_of_two(width), max(block // ROWS.value, 1))
    sizes = {"count": count, "WIDTH": width}
    reduce = Launch(
        reduce_segments,
        (count + 1) * triton.cdiv(width, columns),
        sizes | {"COLUMNS": columns},
        arrays=[x, upstream, starts, order, peaks, totals],
        num_warps=warps,
    )
    finish = Launch(
        finish_entries,
        triton.cdiv(x.size, block),
        sizes | {"entries": x.size, "BLOCK": block},
        arrays=[x, upstream, ids, peaks, totals, out],
        num_warps=warps,
    )
    return [*launches, reduce, finish]


def launch(x: Layout, ids: Layout, y: Layout, *, count: int) -> list[Launch]:
    return softmax_launches("segment_softmax", x, None, ids, y, count)


def launch_backward(
    x: Layout, ids: Layout, y: Layout, upstream: Layout, of_x: Layout, *, count: int
) -> list[Launch]:
    return softmax_launches("segment_softmax backward", y, upstream, ids, of_x, count)
