"""The grouped product in Triton.

A program owns one tile of a result: some rows of one group, or a part of one matrix's gradient.
Only the card knows the groups' sizes, so the grid has room for a partial tile in each.
"""

from typing import Any

import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.machinery.groups.gpu import Grouping, grouping
from isolayer.kernels.machinery.tiles import product, write
from isolayer.kernels.machinery.tilings import TILINGS


@triton.jit
def _start(starts, group):
    return tl.load(starts + group).to(tl.int64)


@triton.jit
def _rows_of(tile, starts, rows, groups, halvings, BLOCK: tl.constexpr):
    """A tile's group, and its span of the sorted rows. The last group is of ids out of range.

    Group g's tiles count from `starts[g] // BLOCK + g`, which leaves enough to the one before.
    """
    group = tl.zeros((), tl.int64)
    last = group + groups
    for _ in range(halvings):
        middle = (group + last + 1) // 2
        has_begun = _start(starts, middle) // BLOCK + middle <= tile
        group, last = tl.where(has_begun, middle, group), tl.where(has_begun, last, middle - 1)
    start = _start(starts, group)
    end = tl.where(group < groups, _start(starts, tl.minimum(group + 1, groups)), rows)
    return group, start + (tile - start // BLOCK - group) * BLOCK, end


@triton.jit
def multiply_rows(
    x, weights, starts, order, y, rows, groups, halvings,
    N_IN: tl.constexpr, N_OUT: tl.constexpr, IS_BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """Backward, `x` is the upstream gradient, and each matrix is read as its transpose."""
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(N_OUT, BLOCK)
    group, first, end = _rows_of(program // across, starts, rows, groups, halvings, BLOCK)
    if first < end:
        place, left = tl.arange(0, BLOCK)[:, None], program % across * BLOCK
        column = tl.arange(0, BLOCK)[None, :]
        # Places in the tile have 32 bits, which saves registers.
        exists = place < tl.minimum(end - first, BLOCK).to(tl.int32)
        is_column = column < tl.minimum(N_OUT - left, BLOCK).to(tl.int32)
        row = tl.load(order + first + place, mask=exists, other=0).to(tl.int64)
        is_valid = group < groups
        inputs, matrix = x + row * N_IN, weights + tl.where(is_valid, group, 0) * N_IN * N_OUT
        if IS_BACKWARD:
            total = product(
                inputs, matrix + (left + column) * N_IN, exists, is_column, N_IN, 1, 1, STEP
            )
            total = tl.where(is_valid, total, 0)
        else:
            total = product(inputs, matrix + left + column, exists, is_column, N_IN, 1, N_OUT, STEP)
            total = tl.where(is_valid, total, float("nan"))
        # Read again, since the offsets would hold registers all through the product.
        row = tl.load(order + first + place, mask=exists, other=0, volatile=True).to(tl.int64)
        write(y + left + row * N_OUT + column, total, exists & is_column)


@triton.jit
def sum_outer_products(
    x, upstream, starts, order, of_weights,
    N_IN: tl.constexpr, N_OUT: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    down, across = tl.cdiv(N_IN, BLOCK), tl.cdiv(N_OUT, BLOCK)
    group = program // across // down
    axis = program // across % down * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = program % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_axis, is_column, end = axis < N_IN, column < N_OUT, _start(starts, group + 1)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(_start(starts, group), end, STEP):
        place = first + tl.arange(0, STEP).to(tl.int64)
        exists = place < end
        row = tl.load(order + place, mask=exists, other=0).to(tl.int64)
        inputs = tl.load(x + row[None, :] * N_IN + axis, mask=is_axis & exists[None, :], other=0)
        at = upstream + row[:, None] * N_OUT + column
        slopes = tl.load(at, mask=exists[:, None] & is_column, other=0)
        total = tl.dot(inputs, slopes, total, input_precision="ieee")  # which 16 bits ignore
    write(of_weights + (group * N_IN + axis) * N_OUT + column, total, is_axis & is_column)


def _tiled(name: str, x: Layout, y: Layout) -> tuple[dict[str, int], dict[str, Any]]:
    """A tiling's block is the side of a tile in float32. Tensor cores take twice that."""
    (block, warps), scale = TILINGS[name], 1 if x.dtype == "float32" else 2
    sizes = {"N_IN": x.shape[-1], "N_OUT": y.shape[-1], "BLOCK": block * scale, "STEP": 16 * scale}
    return sizes, {"num_warps": warps, "num_stages": 2, "maxnreg": 255}


def _by_rows(name: str, x: Layout, weights: Layout, by_id: Grouping, y: Layout) -> Launch:
    constants, options = _tiled(name, x, y)
    rows, groups, block = by_id.order.size, weights.shape[0], constants["BLOCK"]
    grid = (rows // block + groups + 1) * triton.cdiv(y.shape[-1], block)
    constants |= {"rows": rows, "groups": groups, "halvings": groups.bit_length()}
    constants["IS_BACKWARD"] = name.endswith("backward")
    arrays = [x, weights, by_id.starts, by_id.order, y]
    return Launch(multiply_rows, grid, constants, arrays=arrays, **options)


def launch(x: Layout, weights: Layout, ids: Layout, y: Layout) -> list[Launch]:
    name = "grouped_matmul"
    by_id = grouping(ids, weights.shape[0], TILINGS[name].warps)
    return [*by_id.launches, _by_rows(name, x, weights, by_id, y)]


def launch_backward(x: Layout, weights: Layout, ids: Layout, *others: Layout) -> list[Launch]:
    (upstream, of_x, of_weights), name = others, "grouped_matmul backward"
    groups, n_in, n_out = weights.shape
    by_id = grouping(ids, groups, TILINGS[name].warps)
    constants, options = _tiled(name, x, upstream)
    grid = groups * triton.cdiv(n_in, constants["BLOCK"]) * triton.cdiv(n_out, constants["BLOCK"])
    arrays = [x, upstream, by_id.starts, by_id.order, of_weights]
    return [
        *by_id.launches,
        _by_rows(name, upstream, weights, by_id, of_x),
        Launch(sum_outer_products, grid, constants, arrays=arrays, **options),
    ]
