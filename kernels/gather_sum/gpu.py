"""Gather, scale and sum in Triton. The edges are sorted, and a program owns part of one sum."""

import math

import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.machinery.groups.gpu import group_of, grouping
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tiles import read, write
from isolayer.kernels.machinery.tilings import TILINGS

_MOST_COLUMNS, _MOST_EDGES = 128, 32


@triton.jit
def read_rows(x, index, column, inside, count, FEATURES: tl.constexpr, FILL: tl.constexpr):
    """`index` is `count` for a row that is out of range."""
    found = read(x + index * FEATURES + column, inside & (index < count))
    if FILL is not None:
        found = tl.where(inside & (index == count), tl.full((), float(FILL), found.dtype), found)
    return found


@triton.jit
def sum_groups(
    x, sources, weights, starts, order, out, nodes, count,
    FEATURES: tl.constexpr, HEADS: tl.constexpr, FILL: tl.constexpr,
    EDGES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With no `FILL`, a source out of range drops its edge. With no sources, `x` is by edge."""
    ACROSS: tl.constexpr = (FEATURES + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(tl.int64)
    group, column = program // ACROSS, program % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.load(starts + group).to(tl.int64)
    end = tl.load(starts + group + 1, mask=group < count, other=0).to(tl.int64)
    total = tl.zeros(
        (EDGES, COLUMNS), tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    )
    while first < end:
        place = first + tl.arange(0, EDGES)[:, None]
        exists, inside = place < end, (place < end) & (column < FEATURES)
        edge = tl.load(order + place, mask=exists, other=0).to(tl.int64)
        source = edge
        if sources is not None:
            source = group_of(sources, edge, exists, nodes)
        if FILL is None:
            inside &= source < nodes
        terms = read_rows(x, source, column, inside, nodes, FEATURES, FILL)
        if weights is not None:
            terms *= read(weights + edge * HEADS + column // (FEATURES // HEADS), inside)
        total += terms
        first += EDGES
    is_own = (group < count) & (column < FEATURES)
    write(out + group * FEATURES + column, tl.sum(total, 0, keep_dims=True), is_own)


@triton.jit
def dot_runs(
    x, sources, upstream, ids, out, nodes, count, runs,
    FEATURES: tl.constexpr, HEADS: tl.constexpr, FILL: tl.constexpr,
    RUNS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """There is a run for each edge and head."""
    WIDTH: tl.constexpr = FEATURES // HEADS
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    source = group_of(sources, run // HEADS, run < runs, nodes)
    target = group_of(ids, run // HEADS, run < runs, count)
    total = tl.zeros(
        (RUNS, COLUMNS), tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    )
    for left in range(0, WIDTH, COLUMNS):
        place = left + tl.arange(0, COLUMNS)[None, :]
        column, inside = run % HEADS * WIDTH + place, (target < count) & (place < WIDTH)
        slopes = read(upstream + target * FEATURES + column, inside)
        total += slopes * read_rows(x, source, column, inside, nodes, FEATURES, FILL)
    write(out + run, tl.sum(total, 1, keep_dims=True), run < runs)


def _constants(
    x: Layout, weights: Layout | None, count: int, fill: float | None
) -> dict[str, object]:
    """The fill goes as text, since a NaN would equal no earlier launch's."""
    heads = 1 if weights is None else math.prod(weights.shape[1:])
    sizes = {"nodes": x.shape[0], "count": count, "FEATURES": math.prod(x.shape[1:])}
    return {**sizes, "HEADS": heads, "FILL": None if fill is None else repr(float(fill))}


def sum_launches(
    name: str,
    x: Layout,
    sources: Layout | None,
    ids: Layout,
    weights: Layout | None,
    out: Layout,
    fill: float | None,
) -> list[Launch]:
    """A tiling's block is the edges times the features of a tile."""
    (block, warps), count, features = TILINGS[name], out.shape[0], math.prod(x.shape[1:])
    launches, starts, order = grouping(ids, count, warps)
    columns = min(power_of_two(features), _MOST_COLUMNS, block)
    tile = {"EDGES": min(block // columns, _MOST_EDGES), "COLUMNS": columns}
    grid = max(count * triton.cdiv(features, columns), 1)
    arrays = [x, sources, weights, starts, order, out]
    constants = _constants(x, weights, count, fill) | tile
    return [*launches, Launch(sum_groups, grid, constants, arrays=arrays, num_warps=warps)]


def launch(
    x: Layout, sources: Layout, ids: Layout, weights: Layout | None, out: Layout, *, fill: float
) -> list[Launch]:
    return sum_launches("gather_sum", x, sources, ids, weights, out, fill)


def launch_backward(
    x: Layout,
    sources: Layout,
    ids: Layout,
    weights: Layout | None,
    upstream: Layout,
    of_x: Layout,
    of_weights: Layout | None,
    *,
    fill: float,
) -> list[Launch]:
    name = "gather_sum backward"
    launches = sum_launches(name, upstream, ids, sources, weights, of_x, None)
    if of_weights is None:
        return launches
    (block, warps), runs = TILINGS[name], of_weights.size
    width = math.prod(x.shape[1:]) // math.prod(of_weights.shape[1:])
    columns = min(power_of_two(width), _MOST_COLUMNS, block)
    held = min(block // columns, 32 * warps)
    constants = _constants(x, weights, upstream.shape[0], fill)
    constants |= {"runs": runs, "RUNS": held, "COLUMNS": columns}
    arrays, grid = [x, sources, upstream, ids, of_weights], triton.cdiv(runs, held)
    return [*launches, Launch(dot_runs, grid, constants, arrays=arrays, num_warps=warps)]
