"""Top-k in Triton: bisection in registers for short rows, and radix selection for long ones."""

import math

import numpy as np
import triton
import triton.language as tl

from isolayer.kernels.keep_top_k import INFINITY_BITS
from isolayer.kernels.kernel import Launch, Layout, power_of_two

_TILE = 2048  # entries that a program holds at once, when rows are short enough to share one
_LONGEST_IN_REGISTERS = 4096


@triton.jit
def load_keys(
    pointers, inside, BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr
):
    """The entries' bits and keys. No float arithmetic is done, so every dtype is exact."""
    values = tl.load(pointers, mask=inside)
    if BITS == 16:
        bits = values.to(tl.int16, bitcast=True)
        wide = bits.to(tl.int32)
    elif BITS == 32:
        bits = values.to(tl.int32, bitcast=True)
        wide = bits
    else:
        bits = values.to(tl.int64, bitcast=True)
        wide = bits
    keys = tl.minimum(wide & (2 ** (BITS - 1) - 1), INFINITY + 1)
    if not MAGNITUDE:
        keys = tl.where((wide < 0) & (keys <= INFINITY), -keys, keys)
    return bits, keys


@triton.jit
def _store(result, kept, offsets, inside, bits, keep):
    values = tl.where(keep, bits, tl.zeros_like(bits))
    tl.store(result + offsets, values.to(result.dtype.element_ty, bitcast=True), mask=inside)
    tl.store(kept + offsets, keep, mask=inside)


@triton.jit
def _short_rows(
    x, result, kept, rows, k,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    offsets = row * WIDTH + column
    inside = (row < rows) & (column < WIDTH)
    bits, keys = load_keys(x + offsets, inside, BITS, INFINITY, MAGNITUDE)
    lowest = tl.full((ROWS, 1), -(2 ** (BITS - 1)), keys.dtype)
    keys = tl.where(inside, keys, lowest)

    # Builds the largest threshold that k keys reach, from its sign down to its last bit.
    reach = tl.sum((keys >= 0).to(tl.int32), 1, keep_dims=True)
    threshold = tl.where(reach >= k, tl.zeros_like(lowest), lowest)
    bit = tl.full((ROWS, 1), 2 ** (BITS - 2), keys.dtype)
    for _ in range(BITS - 1):
        reach = tl.sum((keys >= threshold + bit).to(tl.int32), 1, keep_dims=True)
        threshold = tl.where(reach >= k, threshold + bit, threshold)
        bit = bit >> 1

    above, tied = keys > threshold, keys == threshold
    room = k - tl.sum(above.to(tl.int32), 1, keep_dims=True)
    keep = above | (tied & (tl.cumsum(tied.to(tl.int32), 1) <= room))
    _store(result, kept, offsets, inside, bits, keep)


@triton.jit
def radix_threshold(
    x, first, k,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    """The kth key of the row that starts at `first`, and how many keys that equal it are kept."""
    digits = tl.arange(0, 256)
    room = tl.zeros((), tl.int64) + k
    threshold = tl.zeros((), tl.int64 if BITS == 64 else tl.int32)

    # Each pass counts one byte of the keys that match the threshold so far, and fixes that byte.
    for shift in tl.static_range(BITS - 8, -1, -8):
        counts = tl.zeros((256,), tl.int64)
        column = tl.arange(0, BLOCK).to(tl.int64)
        for _ in range((WIDTH + BLOCK - 1) // BLOCK):
            inside = column < WIDTH
            _bits, keys = load_keys(x + first + column, inside, BITS, INFINITY, MAGNITUDE)
            if shift == BITS - 8:
                digit = (keys >> shift) + 128
            else:
                digit = (keys >> shift) & 255
                inside &= (keys >> (shift + 8)) == threshold
            counts += tl.histogram(digit.to(tl.int32), 256, mask=inside).to(tl.int64)
            column += BLOCK
        reach = tl.cumsum(counts, 0, reverse=True)
        chosen = tl.max(tl.where(reach >= room, digits, 0), 0)
        room -= tl.sum(tl.where(digits > chosen, counts, 0), 0)
        threshold = threshold * 256 + (chosen - 128 if shift == BITS - 8 else chosen)
    return threshold, room


@triton.jit
def _long_row(
    x, result, kept, k,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * WIDTH
    threshold, room = radix_threshold(x, first, k, WIDTH, BLOCK, BITS, INFINITY, MAGNITUDE)
    column = tl.arange(0, BLOCK).to(tl.int64)
    for _ in range((WIDTH + BLOCK - 1) // BLOCK):
        inside = column < WIDTH
        bits, keys = load_keys(x + first + column, inside, BITS, INFINITY, MAGNITUDE)
        tied = (inside & (keys == threshold)).to(tl.int32)
        keep = (keys > threshold) | ((tied != 0) & (tl.cumsum(tied, 0) <= room))
        _store(result, kept, first + column, inside, bits, keep)
        room -= tl.sum(tied, 0)
        column += BLOCK


@triton.jit
def keep_top_k(
    x, result, kept, rows, k,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    if WIDTH <= BLOCK:
        _short_rows(x, result, kept, rows, k, WIDTH, ROWS, BLOCK, BITS, INFINITY, MAGNITUDE)
    else:
        _long_row(x, result, kept, k, WIDTH, BLOCK, BITS, INFINITY, MAGNITUDE)


def launch(x: Layout, k: int, by: str) -> Launch:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    block = min(power_of_two(width), _LONGEST_IN_REGISTERS)
    rows_per_program = max(_TILE // block, 1)
    return Launch(
        keep_top_k,
        inputs=(x,),
        outputs=(x, Layout(x.shape, "bool")),
        sizes={"rows": rows, "k": k},
        constants={
            "WIDTH": width,
            "ROWS": rows_per_program,
            "BLOCK": block,
            "BITS": 8 * np.dtype(x.dtype).itemsize,
            "INFINITY": INFINITY_BITS[x.dtype],
            "MAGNITUDE": by == "magnitude",
        },
        grid=(-(-rows // rows_per_program), 1, 1),
        warps=8,  # with 16, long rows spill registers on sm_90
    )
