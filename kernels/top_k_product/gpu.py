"""Top-k and a sparse product in Triton. A program reads its own stores back, after a barrier."""

import math

import numpy as np
import triton
import triton.language as tl

from isolayer.kernels import top_k_product
from isolayer.kernels.keep_top_k import INFINITY_BITS
from isolayer.kernels.keep_top_k.gpu import load_keys, radix_threshold
from isolayer.kernels.machinery.kernel import Launch, Layout, power_of_two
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


def launch(*inputs: Layout, k: int, by: str, backward: bool = False) -> Launch:
    """A tiling's block is the entries of a row, or the kept indices, that a program holds."""
    longest, warps = TILINGS["top_k_product backward" if backward else "top_k_product"]
    x, (width, n_out) = inputs[0], inputs[1].shape
    rows, columns = math.prod(x.shape[:-1]), min(power_of_two(n_out), _MOST_COLUMNS)
    outputs = top_k_product.outputs(*inputs, k=k, by=by, backward=backward)
    block = min(power_of_two(width), longest)
    constants = {"WIDTH": width, "N_OUT": n_out, "K": k, "BLOCK": block, "COLUMNS": columns}
    if backward:
        tiles = -(-width // KEPT.value) * -(-n_out // columns)
        grid = rows + tiles, 1, 1
        return Launch(
            product_backward, inputs, outputs, {"rows": rows}, constants, grid, warps, registers=64
        )
    constants |= {
        "BITS": 8 * np.dtype(x.dtype).itemsize,
        "INFINITY": INFINITY_BITS[x.dtype],
        "MAGNITUDE": by == "magnitude",
    }
    return Launch(
        product_forward, inputs, outputs, {}, constants, (rows, 1, 1), warps, registers=128
    )
