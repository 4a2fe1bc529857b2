"""Top-k and a sparse product in Triton. A program reads its own stores back, after a barrier."""

import math

import numpy as np
import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.keep_top_k import INFINITY_BITS
from isolayer.kernels.keep_top_k.gpu import load_keys, radix_threshold
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tiles import read, write
from isolayer.kernels.machinery.tilings import TILINGS

KEPT = tl.constexpr(16)  # rows of the matrix at a time
_MOST_COLUMNS = 128


@triton.jit
def _zeros(like, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros(
        (ROWS, COLUMNS), tl.float64 if like.dtype.element_ty == tl.float64 else tl.float32
    )


@triton.jit
def product_forward(
    x, weight, y, indices,
    WIDTH: tl.constexpr, N_OUT: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    threshold, room = radix_threshold(x, row * WIDTH, K, WIDTH, BLOCK, BITS, INFINITY, MAGNITUDE)
    own, noted = indices + row * K, 0
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        _bits, keys = load_keys(x + row * WIDTH + at, at < WIDTH, BITS, INFINITY, MAGNITUDE)
        tied = ((at < WIDTH) & (keys == threshold)).to(tl.int32)
        keep = ((at < WIDTH) & (keys > threshold)) | ((tied != 0) & (tl.cumsum(tied, 0) <= room))
        tl.store(own + noted + tl.cumsum(keep.to(tl.int32), 0) - 1, at, mask=keep)
        room -= tl.sum(tied, 0)
        noted += tl.sum(keep.to(tl.int32), 0)
    tl.debug_barrier()

    for left in range(0, N_OUT, COLUMNS):
        column, total = left + tl.arange(0, COLUMNS)[None, :], _zeros(x, KEPT, COLUMNS)
        for first in range(0, K, KEPT):
            rank = first + tl.arange(0, KEPT)[:, None]
            index = tl.load(own + rank, mask=rank < K, other=0).to(tl.int64)
            rows = read(weight + index * N_OUT + column, (rank < K) & (column < N_OUT))
            total += read(x + row * WIDTH + index, rank < K) * rows
        write(y + row * N_OUT + column, tl.sum(total, 0, keep_dims=True), column < N_OUT)


@triton.jit
def _of_x(
    weight, indices, upstream, of_x, row,
    WIDTH: tl.constexpr, N_OUT: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        write(of_x + row * WIDTH + at, tl.zeros((BLOCK,), tl.float32), at < WIDTH)
    tl.debug_barrier()
    for first in range(0, K, KEPT):
        rank, total = first + tl.arange(0, KEPT)[:, None], _zeros(of_x, KEPT, COLUMNS)
        index = tl.load(indices + row * K + rank, mask=rank < K, other=0).to(tl.int64)
        for left in range(0, N_OUT, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            rows = read(weight + index * N_OUT + column, (rank < K) & (column < N_OUT))
            total += read(upstream + row * N_OUT + column, column < N_OUT) * rows
        write(of_x + row * WIDTH + index, tl.sum(total, 1, keep_dims=True), rank < K)


@triton.jit
def _of_weight(
    x, indices, upstream, of_weight, tile, rows,
    WIDTH: tl.constexpr, N_OUT: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """It owns one tile of the gradient, and looks through all the indices for its rows."""
    ACROSS: tl.constexpr = (N_OUT + COLUMNS - 1) // COLUMNS
    top, column = tile // ACROSS * KEPT, tile % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    own, total = top + tl.arange(0, KEPT)[:, None], _zeros(x, KEPT, COLUMNS)
    start, end = tl.zeros((), tl.int64), (tl.zeros((), tl.int64) + rows) * K
    while start < end:
        place = tl.arange(0, BLOCK)
        found = tl.load(indices + start + place, mask=start + place < end, other=-1)
        place = tl.where((found >= top) & (found < top + KEPT), place, BLOCK)
        first = tl.min(place, 0)
        while first < BLOCK:
            row, index = (start + first) // K, tl.load(indices + start + first)
            factor = tl.load(x + row * WIDTH + index).to(total.dtype)
            step = factor * read(upstream + row * N_OUT + column, column < N_OUT)
            total += tl.where(own == index, step, 0)
            first = tl.min(tl.where(place > first, place, BLOCK), 0)
        start += BLOCK
    write(of_weight + own * N_OUT + column, total, (own < WIDTH) & (column < N_OUT))


@triton.jit
def product_backward(
    x, weight, indices, upstream, of_x, of_weight, rows,
    WIDTH: tl.constexpr, N_OUT: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    if program < rows:
        _of_x(weight, indices, upstream, of_x, program, WIDTH, N_OUT, K, BLOCK, COLUMNS)
    else:
        _of_weight(
            x, indices, upstream, of_weight, program - rows, rows, WIDTH, N_OUT, K, BLOCK, COLUMNS
        )


def _tiled(name: str, weight: Layout, k: int) -> tuple[dict[str, int], int]:
    """A tiling's block is the entries of a row, or the kept indices, that a program holds."""
    (longest, warps), (width, n_out) = TILINGS[name], weight.shape
    block, columns = min(power_of_two(width), longest), min(power_of_two(n_out), _MOST_COLUMNS)
    return {"WIDTH": width, "N_OUT": n_out, "K": k, "BLOCK": block, "COLUMNS": columns}, warps


def launch(x: Layout, weight: Layout, *outputs: Layout, k: int, by: str) -> Launch:
    constants, warps = _tiled("top_k_product", weight, k)
    constants |= {"BITS": 8 * np.dtype(x.dtype).itemsize, "INFINITY": INFINITY_BITS[x.dtype]}
    constants |= {"MAGNITUDE": by == "magnitude"}
    rows = math.prod(x.shape[:-1])
    return Launch(product_forward, rows, constants, num_warps=warps, num_stages=1, maxnreg=128)


def launch_backward(x: Layout, weight: Layout, *others: Layout, k: int) -> Launch:
    constants, warps = _tiled("top_k_product backward", weight, k)
    constants["rows"] = rows = math.prod(x.shape[:-1])
    grid = rows + math.prod(map(triton.cdiv, weight.shape, (KEPT.value, constants["COLUMNS"])))
    return Launch(product_backward, grid, constants, num_warps=warps, num_stages=1, maxnreg=64)
