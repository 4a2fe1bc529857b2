"""The masked product in Triton. A program reads a block's mask, and skips an empty one."""

import math
from typing import Any

import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tiles import read, write
from isolayer.kernels.machinery.tilings import TILINGS

INNER, COLUMNS = tl.constexpr(32), tl.constexpr(64)  # a block of the matrix
_FEWEST_ROWS = 16


@triton.jit
def _block(mask, inner, column, N_IN: tl.constexpr, N_OUT: tl.constexpr, TRANSPOSED: tl.constexpr):
    """Its offsets, which of them lie inside the matrix, its flags, and whether any is set."""
    if TRANSPOSED:
        cell = inner[:, None] + column[None, :].to(tl.int64) * N_IN
    else:
        cell = inner[:, None] * N_OUT + column[None, :]
    inside = (inner[:, None] < N_IN) & (column[None, :] < N_OUT)
    flags = tl.load(mask + cell, mask=inside, other=0) != 0
    return cell, inside, flags, tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _cells(row, column, rows, WIDTH: tl.constexpr):
    return row[:, None] * WIDTH + column[None, :], (row[:, None] < rows) & (column[None, :] < WIDTH)


@triton.jit
def _activated(z, ACTIVATION: tl.constexpr):
    """The result, and its slope."""
    if ACTIVATION == "relu":
        y, slope = tl.where(z < 0, 0, z), tl.where(z > 0, 1.0, 0.0)
    elif ACTIVATION == "gelu":
        share = (1 + tl.erf(z * 0.7071067811865476)) / 2
        y, slope = z * share, share + z * tl.exp(-z * z / 2) * 0.3989422804014327
    elif ACTIVATION == "tanh":
        small, square = tl.exp(-2 * tl.abs(z)), z * z
        # Near 0, 1 - small would lose every digit.
        series = z * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))
        y = tl.where(square < 0.04, series, tl.where(z < 0, small - 1, 1 - small) / (1 + small))
        slope = 4 * small / ((1 + small) * (1 + small))
    else:
        small = tl.exp(-tl.abs(z))
        y, slope = tl.where(z < 0, small, 1) / (1 + small), small / ((1 + small) * (1 + small))
        if ACTIVATION == "silu":
            y, slope = z * y, y + z * slope
    return y, slope


@triton.jit
def masked_forward(
    x, weight, bias, mask, y, slope, rows,
    N_IN: tl.constexpr, N_OUT: tl.constexpr, ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (N_OUT + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(tl.int64)
    row = program // ACROSS * ROWS + tl.arange(0, ROWS)
    column = program % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, N_IN, INNER):
        inner = first + tl.arange(0, INNER).to(tl.int64)
        cell, inside, flags, is_used = _block(mask, inner, column, N_IN, N_OUT, TRANSPOSED)
        if is_used:
            at, exists = _cells(row, inner, rows, N_IN)
            kept = tl.where(flags, read(weight + cell, inside), 0)
            total = tl.dot(read(x + at, exists), kept, total, input_precision=PRECISION)
    if bias is not None:
        total += read(bias + column, column < N_OUT)[None, :]
    own, is_own = _cells(row, column, rows, N_OUT)
    if ACTIVATION is not None:
        total, rate = _activated(total, ACTIVATION)
        write(slope + own, rate, is_own)
    write(y + own, total, is_own)


@triton.jit
def _before_activation(
    slope, upstream, row, column, rows, N_OUT: tl.constexpr, ACTIVATION: tl.constexpr
):
    at, exists = _cells(row, column, rows, N_OUT)
    gradient = read(upstream + at, exists)
    if ACTIVATION is not None:
        rate = read(slope + at, exists)
        gradient = tl.where(rate == 0, 0, gradient * rate)
    return gradient


@triton.jit
def _of_x(
    weight, mask, slope, upstream, of_x, program, rows,
    N_IN: tl.constexpr, N_OUT: tl.constexpr, ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    DOWN: tl.constexpr = (N_IN + INNER - 1) // INNER
    row = program // DOWN * ROWS + tl.arange(0, ROWS)
    inner = program % DOWN * INNER + tl.arange(0, INNER)
    total = tl.zeros((ROWS, INNER), tl.float32)
    for first in range(0, N_OUT, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        cell, inside, flags, is_used = _block(mask, inner, column, N_IN, N_OUT, TRANSPOSED)
        if is_used:
            gradient = _before_activation(slope, upstream, row, column, rows, N_OUT, ACTIVATION)
            kept = tl.where(flags, read(weight + cell, inside), 0)
            total = tl.dot(gradient, tl.trans(kept), total, input_precision=PRECISION)
    own, is_own = _cells(row, inner, rows, N_IN)
    write(of_x + own, total, is_own)


@triton.jit
def _of_fields(
    x, mask, slope, upstream, of_weight, of_bias, program, rows,
    N_IN: tl.constexpr, N_OUT: tl.constexpr, ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """It owns one block. Those of the top row also sum the bias's gradient."""
    ACROSS: tl.constexpr = (N_OUT + COLUMNS - 1) // COLUMNS
    inner = program // ACROSS * INNER + tl.arange(0, INNER)
    column = program % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    cell, inside, flags, is_used = _block(mask, inner, column, N_IN, N_OUT, TRANSPOSED)
    total, summed = tl.zeros((INNER, COLUMNS), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    start = tl.zeros((), tl.int64)
    while (start < rows) & (is_used | (program < ACROSS)):
        row = start + tl.arange(0, ROWS)
        gradient = _before_activation(slope, upstream, row, column, rows, N_OUT, ACTIVATION)
        at, exists = _cells(row, inner, rows, N_IN)
        total = tl.dot(tl.trans(read(x + at, exists)), gradient, total, input_precision=PRECISION)
        summed += tl.sum(gradient, 0)
        start += ROWS
    write(of_weight + cell, tl.where(flags, total, 0), inside)
    if of_bias is not None:
        write(of_bias + column, summed, column < tl.where(program < ACROSS, N_OUT, 0))


@triton.jit
def masked_backward(
    x, weight, bias, mask, slope, upstream, of_x, of_weight, of_bias, rows,
    N_IN: tl.constexpr, N_OUT: tl.constexpr, ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = ((N_IN + INNER - 1) // INNER) * ((N_OUT + COLUMNS - 1) // COLUMNS)
    program = tl.program_id(0).to(tl.int64)
    if program < BLOCKS:
        _of_fields(
            x, mask, slope, upstream, of_weight, of_bias, program, rows,
            N_IN, N_OUT, ROWS, ACTIVATION, PRECISION, TRANSPOSED,
        )  # fmt: skip
    else:
        _of_x(
            weight, mask, slope, upstream, of_x, program - BLOCKS, rows,
            N_IN, N_OUT, ROWS, ACTIVATION, PRECISION, TRANSPOSED,
        )  # fmt: skip


def _tiled(
    name: str, x: Layout, weight: Layout, then: str | None, transposed: bool
) -> tuple[dict[str, Any], int, int]:
    """The constants, bands of rows and warps. A tiling's block is a program's most rows."""
    (block, warps), rows = TILINGS[name], math.prod(x.shape[:-1])
    tile, n_out = min(max(power_of_two(rows), _FEWEST_ROWS), block), weight.size // x.shape[-1]
    sizes = {"rows": rows, "N_IN": x.shape[-1], "N_OUT": n_out, "ROWS": tile}
    # Triton's default is TF32 on the cards that have it, which holds every 16-bit float.
    precision = "ieee" if x.dtype == "float32" else None
    options = {"ACTIVATION": then, "PRECISION": precision, "TRANSPOSED": transposed}
    return sizes | options, -(-rows // tile), warps


def launch(
    x: Layout, weight: Layout, *others: Layout | None, then: str | None, transposed: bool = False
) -> Launch:
    constants, bands, warps = _tiled("masked_product", x, weight, then, transposed)
    grid = bands * triton.cdiv(constants["N_OUT"], COLUMNS.value)
    return Launch(masked_forward, grid, constants, num_warps=warps, num_stages=1, maxnreg=128)


def launch_backward(
    x: Layout, weight: Layout, *others: Layout | None, then: str | None, transposed: bool = False
) -> Launch:
    constants, bands, warps = _tiled("masked_product backward", x, weight, then, transposed)
    down = triton.cdiv(constants["N_IN"], INNER.value)
    grid = down * (triton.cdiv(constants["N_OUT"], COLUMNS.value) + bands)
    return Launch(masked_backward, grid, constants, num_warps=warps, num_stages=1, maxnreg=255)
