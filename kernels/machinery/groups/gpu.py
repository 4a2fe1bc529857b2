"""A radix sort in Triton, from the lowest digit up. Each program owns one span of the entries."""

from typing import NamedTuple

import triton
import triton.language as tl

from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.launch import Launch

BITS, DIGITS = tl.constexpr(4), tl.constexpr(16)
BLOCK, MOST_SPANS = tl.constexpr(128), tl.constexpr(256)


@triton.jit
def group_of(ids, at, exists, count):
    """The id at each place, from 0 up; or `count` if there is none, or it is out of range."""
    index = tl.load(ids + at, mask=exists, other=0).to(tl.int64)
    index = tl.where(index < 0, index + count, index)
    return tl.where(exists & (index >= 0) & (index < count), index, count)


@triton.jit
def _block(ids, before, first, entries, count, shift):
    """Its entries, and for each a row that has a 1 at its digit."""
    entry = first + tl.arange(0, BLOCK)
    exists = entry < entries
    if before is not None:
        entry = tl.load(before + entry, mask=exists, other=0).to(tl.int64)
    digit = (group_of(ids, entry, exists, count) >> shift).to(tl.int32) & (DIGITS - 1)
    flags = (digit[:, None] == tl.arange(0, DIGITS)[None, :]) & exists[:, None]
    return entry, exists, flags.to(tl.int32)


@triton.jit(do_not_specialize=["shift"])
def count_digits(ids, before, tallies, entries, span, count, shift):
    program = tl.program_id(0).to(tl.int64)
    tally, first = tl.zeros((DIGITS,), tl.int64), program * span
    while first < (program + 1) * span:
        tally += tl.sum(_block(ids, before, first, entries, count, shift)[2], 0)
        first += BLOCK
    tl.store(tallies + program * DIGITS + tl.arange(0, DIGITS), tally)


@triton.jit(do_not_specialize=["shift"])
def place_digits(ids, before, tallies, after, entries, span, count, shift):
    program, spans = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPANS)[:, None]
    cells = tallies + spans * DIGITS + tl.arange(0, DIGITS)[None, :]
    table = tl.load(cells, mask=spans < tl.num_programs(0), other=0).to(tl.int64)
    totals = tl.sum(table, 0)
    free = tl.cumsum(totals, 0) - totals + tl.sum(tl.where(spans < program, table, 0), 0)
    first = program * span
    while first < (program + 1) * span:
        entry, exists, flags = _block(ids, before, first, entries, count, shift)
        place = tl.sum(flags * (free[None, :] + tl.cumsum(flags, 0) - 1), 1)
        tl.store(after + place, entry, mask=exists)
        free += tl.sum(flags, 0)
        first += BLOCK


@triton.jit
def find_starts(ids, order, starts, entries, count, halvings):
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    low = tl.zeros((BLOCK,), tl.int64)
    high = low + entries
    for _ in range(halvings):
        middle, is_open = (low + high) // 2, low < high
        entry = tl.load(order + middle, mask=is_open, other=0).to(tl.int64)
        is_before = group_of(ids, entry, is_open, count) < group
        low = tl.where(is_open & is_before, middle + 1, low)
        high = tl.where(is_before, high, middle)
    tl.store(starts + group, low, mask=group <= count)


class Grouping(NamedTuple):
    launches: list[Launch]
    starts: Layout  # scratch memory, as `order` is; widen what you load from either
    order: Layout


def grouping(ids: Layout, count: int, warps: int = 4) -> Grouping:
    entries = ids.size
    dtype = "int32" if entries < 2**31 else "int64"
    span = triton.cdiv(entries, BLOCK.value * MOST_SPANS.value) * BLOCK.value
    spans, launches = triton.cdiv(entries, span), []
    tallies, starts = Layout((spans, DIGITS.value), dtype), Layout((count + 1,), dtype)
    orders, before = [Layout((entries,), dtype) for _ in range(2)], None
    for turn, shift in enumerate(range(0, max(count.bit_length(), 1), BITS.value)):
        sizes = {"entries": entries, "span": span, "count": count, "shift": shift}
        read, order = [ids, before, tallies], orders[turn % 2]
        launches += [
            Launch(count_digits, spans, sizes, arrays=read, num_warps=warps),
            Launch(place_digits, spans, sizes, arrays=[*read, order], num_warps=warps),
        ]
        before = order
    sizes = {"entries": entries, "count": count, "halvings": entries.bit_length()}
    grid = triton.cdiv(count + 1, BLOCK.value)
    launches += [Launch(find_starts, grid, sizes, arrays=[ids, order, starts], num_warps=warps)]
    return Grouping(launches, starts, order)
