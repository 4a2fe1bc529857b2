"""Neighbour search in Triton. A program keeps the best keys of a few points in registers."""

import math

import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout, nearest_indices
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tilings import TILINGS

_KEYS = 2048  # that a program keeps
INFINITY, NO_KEY = tl.constexpr(nearest_indices.INFINITY_BITS), tl.constexpr(nearest_indices.NO_KEY)


@triton.jit
def _least(keys):
    return tl.min(keys, 1, keep_dims=True)


@triton.jit
def _worst(keys):
    return tl.max(keys, 1, keep_dims=True)


@triton.jit
def nearest(
    points, among, indices, n, size,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, KEPT: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    program, programs_each = tl.program_id(0).to(tl.int64), (n + ROWS - 1) // ROWS
    group = program // programs_each
    row = program % programs_each * ROWS + tl.arange(0, ROWS)[:, None]
    rank, exists = tl.arange(0, KEPT)[None, :], row < n
    # Empty places have distinct keys above any point's. Spare places are never the worst.
    best = tl.where(rank < COUNT, NO_KEY - rank.to(tl.int64), -1) + tl.zeros((ROWS, KEPT), tl.int64)

    start = tl.zeros((), tl.int64)
    while start < size:
        other = start + tl.arange(0, TILE)[None, :]
        own_axis, other_axis = (
            points + (group * n + row) * WIDTH,
            among + (group * size + other) * WIDTH,
        )
        total = tl.zeros((ROWS, TILE), tl.float32)
        for axis in range(WIDTH):
            here = tl.load(own_axis + axis, mask=exists, other=0).to(tl.float32)
            step = here - tl.load(other_axis + axis, mask=other < size, other=0).to(tl.float32)
            total += step * step
        bits = tl.minimum(total.to(tl.int32, bitcast=True) & 0x7FFF_FFFF, INFINITY).to(tl.int64)
        keys = tl.where(exists & (other < size), (bits << 32) | other, NO_KEY)
        least, worst = _least(keys), _worst(best)
        while tl.max((least < worst).to(tl.int32)) > 0:
            best = tl.where((best == worst) & (least < worst), least, best)
            keys = tl.where(keys == least, NO_KEY, keys)
            least, worst = _least(keys), _worst(best)
        start += TILE

    best = tl.where(rank < COUNT, best, NO_KEY)
    for place in range(COUNT):
        least = _least(best)
        tl.store(indices + (group * n + row) * COUNT + place, least.to(tl.int32), mask=exists)
        best = tl.where(best == least, NO_KEY, best)


def launch(points: Layout, among: Layout, indices: Layout, *, count: int) -> Launch:
    """A tiling's block is the other points that a program compares at a time."""
    block, warps = TILINGS["nearest_indices"]
    (*lead, n, width), kept = points.shape, power_of_two(count)
    rows = min(max(_KEYS // kept, 1), 32)
    constants = {"n": n, "size": among.shape[-2], "WIDTH": width, "COUNT": count}
    constants |= {"ROWS": rows, "KEPT": kept, "TILE": block}
    return Launch(
        nearest, math.prod(lead) * -(-n // rows), constants, num_warps=warps, num_stages=1
    )
