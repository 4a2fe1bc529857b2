"""Top-k in Triton: bisection in registers for short rows, and radix selection for long ones.

A long row is split into as many parts as fill a GPU, and there is a launch for each byte of the
threshold.
"""

import functools
import math

import numpy as np
import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.keep_top_k import INFINITY_BITS
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tilings import TILINGS

_LONGEST_SHORT, _BITS_IN_REGISTERS = 1024, 16_384 * 32
_PROGRAMS = 512  # enough to fill a GPU
_MOST_PARTS, _MOST_WARPS = 128, 16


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
def _count(flags):
    return tl.sum(flags.to(tl.int32), 1, keep_dims=True)


@triton.jit
def _middle(low, high):
    return (low >> 1) + (high >> 1) + (low & high & 1)


@triton.jit
def _largest(keys, inside, k, GROUPS: tl.constexpr, BITS: tl.constexpr):
    """Flags the k largest keys of each row, by bisection. There are at least k groups."""
    ROWS: tl.constexpr = keys.shape[0]
    BLOCK: tl.constexpr = keys.shape[1]
    keys = tl.where(inside, keys, tl.full((1, 1), -(2 ** (BITS - 1)), keys.dtype))
    # Each group's best reaches the least of them, so k keys do; and none reaches `high`.
    best = tl.max(tl.reshape(keys, (ROWS, BLOCK // GROUPS, GROUPS)), 1)
    low, high = tl.min(best, 1, keep_dims=True), tl.max(best, 1, keep_dims=True) + 1
    reach, middle = _count(keys >= low), _middle(low, high)
    while tl.max(((reach > k) & (middle > low)).to(tl.int32)) > 0:
        count = _count(keys >= middle)
        low, high = tl.where(count >= k, middle, low), tl.where(count >= k, high, middle)
        reach, middle = tl.where(count >= k, count, reach), _middle(low, high)
    keep = keys >= low
    if tl.max(reach) > k:
        above, tied = keys > low, keys == low
        keep = above | (tied & (tl.cumsum(tied.to(tl.int32), 1) <= k - _count(above)))
    return keep & inside


@triton.jit
def short_rows(
    x, result, kept, rows, k,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, GROUPS: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    offsets = row * WIDTH + column
    inside = (row < rows) & (column < WIDTH)
    bits, keys = load_keys(x + offsets, inside, BITS, INFINITY, MAGNITUDE)
    _store(result, kept, offsets, inside, bits, _largest(keys, inside, k, GROUPS, BITS))


@triton.jit
def _histogram(digits, counted):
    """Triton's costs as much for an entry that is left out, so a few are first picked out."""
    DEPTH: tl.constexpr = 16
    LANES: tl.constexpr = digits.shape[0] // DEPTH
    counts, left = tl.zeros((256,), tl.int32), tl.sum(counted.to(tl.int32), 0)
    if left > LANES:
        counts = tl.histogram(digits, 256, mask=counted)
    else:
        tagged = tl.where(counted, tl.arange(0, DEPTH * LANES) * 256 + digits, -1)
        tagged = tl.reshape(tagged, (LANES, DEPTH), can_reorder=True)
        while left > 0:
            picked = tl.max(tagged, 1)
            counts += tl.histogram(picked & 255, 256, mask=picked >= 0)
            tagged = tl.where(tagged == picked[:, None], -1, tagged)
            left -= tl.sum((picked >= 0).to(tl.int32), 0)
    return counts


@triton.jit
def _count_bytes(
    x, length, threshold,
    SHIFT: tl.constexpr, LONGEST: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    """How often each value of one byte occurs, among the keys that match the threshold so far."""
    counts, column = tl.zeros((256,), tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    for _ in range((LONGEST + BLOCK - 1) // BLOCK):
        inside = column < length
        _bits, keys = load_keys(x + column, inside, BITS, INFINITY, MAGNITUDE)
        if SHIFT == BITS - 8:
            counts += tl.histogram(((keys >> SHIFT) + 128).to(tl.int32), 256, mask=inside)
        else:
            matches = inside & ((keys >> (SHIFT + 8)) == threshold)
            counts += _histogram(((keys >> SHIFT) & 255).to(tl.int32), matches)
        column += BLOCK
    return counts


@triton.jit
def _fix_byte(counts, threshold, room, IS_FIRST: tl.constexpr):
    """Appends to the threshold the largest byte that `room` keys reach."""
    digits = tl.arange(0, 256)
    chosen = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= room, digits, 0), 0)
    room -= tl.sum(tl.where(digits > chosen, counts, 0), 0)
    return threshold * 256 + (chosen - 128 if IS_FIRST else chosen), room, chosen


@triton.jit
def radix_threshold(
    x, first, k,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    """The kth key of the row that starts at `first`, and how many keys that equal it are kept."""
    room = tl.zeros((), tl.int64) + k
    threshold = tl.zeros((), tl.int64 if BITS == 64 else tl.int32)
    for shift in tl.static_range(BITS - 8, -1, -8):
        counts = _count_bytes(
            x + first, WIDTH, threshold, shift, WIDTH, BLOCK, BITS, INFINITY, MAGNITUDE
        )
        threshold, room, _ = _fix_byte(counts, threshold, room, shift == BITS - 8)
    return threshold, room


@triton.jit
def _keep_run(
    x, result, kept, first, length, threshold, room,
    LONGEST: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK).to(tl.int64)
    for _ in range((LONGEST + BLOCK - 1) // BLOCK):
        inside = column < length
        bits, keys = load_keys(x + first + column, inside, BITS, INFINITY, MAGNITUDE)
        tied = (inside & (keys == threshold)).to(tl.int32)
        keep = (keys > threshold) | ((tied != 0) & (tl.cumsum(tied, 0) <= room))
        _store(result, kept, first + column, inside, bits, keep)
        room -= tl.sum(tied, 0)
        column += BLOCK


@triton.jit
def _search_so_far(tally, row, PARTS: tl.constexpr):
    """A row's tally has 256 counts for each part, and then its threshold and room as int64."""
    return (tally + (row * (PARTS + 1) + PARTS) * 256).to(tl.pointer_type(tl.int64))


@triton.jit
def _resume(tally, row, part, PARTS: tl.constexpr, BITS: tl.constexpr, IS_FIRST: tl.constexpr):
    """Fixes the byte that was counted last. It also gives the ties in the parts before `part`."""
    counts, before = tl.zeros((256,), tl.int64), tl.zeros((256,), tl.int64)
    for each in tl.range(PARTS, loop_unroll_factor=8):
        own = tl.load(tally + (row * (PARTS + 1) + each) * 256 + tl.arange(0, 256))
        counts += own
        before += tl.where(each < part, own, 0)
    so_far = _search_so_far(tally, row, PARTS)
    threshold, room, chosen = _fix_byte(counts, tl.load(so_far), tl.load(so_far + 1), IS_FIRST)
    ties = tl.sum(tl.where(tl.arange(0, 256) == chosen, before, 0), 0)
    return threshold.to(tl.int64 if BITS == 64 else tl.int32), room, ties


@triton.jit
def _own_part(WIDTH: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    row, part = program // PARTS, program % PARTS
    return row, part, row * WIDTH + part * PART, tl.minimum(WIDTH - part * PART, PART)


@triton.jit
def count_part(
    x, earlier, tally, k,
    WIDTH: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    row, part, first, length = _own_part(WIDTH, PART, PARTS)
    threshold, room = tl.zeros((), tl.int64), tl.zeros((), tl.int64) + k
    if SHIFT < BITS - 8:
        threshold, room, _ = _resume(earlier, row, part, PARTS, BITS, SHIFT == BITS - 16)
    counts = _count_bytes(
        x + first, length, threshold, SHIFT, PART, BLOCK, BITS, INFINITY, MAGNITUDE
    )
    tl.store(tally + (row * (PARTS + 1) + part) * 256 + tl.arange(0, 256), counts.to(tl.int32))
    so_far = _search_so_far(tally, row, PARTS)
    tl.store(so_far, threshold.to(tl.int64), mask=part == 0)
    tl.store(so_far + 1, room, mask=part == 0)


@triton.jit
def count_first_part(
    x, tally, k,
    WIDTH: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    count_part(x, None, tally, k, WIDTH, PART, PARTS, BLOCK, BITS, INFINITY, MAGNITUDE, BITS - 8)


@triton.jit
def keep_part(
    x, tally, result, kept,
    WIDTH: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr, MAGNITUDE: tl.constexpr,
):  # fmt: skip
    row, part, first, length = _own_part(WIDTH, PART, PARTS)
    threshold, room, ties = _resume(tally, row, part, PARTS, BITS, False)
    _keep_run(
        x, result, kept, first, length, threshold, room - ties,
        PART, BLOCK, BITS, INFINITY, MAGNITUDE,
    )  # fmt: skip


def launch(x: Layout, result: Layout, kept: Layout, *, k: int, by: str) -> list[Launch]:
    """A tiling's block is the entries that a program holds, of one row or of several."""
    rows, width, bits = math.prod(x.shape[:-1]), x.shape[-1], 8 * np.dtype(x.dtype).itemsize
    constants = {"WIDTH": width, "BITS": bits}
    constants |= {"INFINITY": INFINITY_BITS[x.dtype], "MAGNITUDE": by == "magnitude"}
    if width * max(bits, 32) <= _BITS_IN_REGISTERS:
        tile, warps = TILINGS["keep_top_k short" if width <= _LONGEST_SHORT else "keep_top_k wide"]
        block = power_of_two(width)
        rows_each, warps = max(tile // block, 1), min(warps * max(block // tile, 1), _MOST_WARPS)
        constants |= {"BLOCK": block, "ROWS": rows_each, "GROUPS": min(power_of_two(k), block)}
        constants |= {"rows": rows, "k": k}
        return [Launch(short_rows, -(-rows // rows_each), constants, num_warps=warps, num_stages=1)]

    block, warps = TILINGS["keep_top_k long"]
    parts = min(-(-_PROGRAMS // rows), _MOST_PARTS)
    part = -(-width // (parts * block)) * block
    parts = -(-width // part)
    constants |= {"BLOCK": block, "PART": part, "PARTS": parts}
    each = functools.partial(Launch, num_warps=warps, num_stages=1, maxnreg=128)
    tally, grid = Layout((rows, parts + 1, 256), "int32"), rows * parts
    launches = [each(count_first_part, grid, constants | {"k": k}, arrays=[x, tally])]
    for shift in range(bits - 16, -1, -8):
        earlier, tally = tally, Layout(*tally)
        own = constants | {"k": k, "SHIFT": shift}
        launches.append(each(count_part, grid, own, arrays=[x, earlier, tally]))
    return [*launches, each(keep_part, grid, constants, arrays=[x, tally, result, kept])]
