"""The masked product by its kept weights alone. Each thread lists those of its own features."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from isolayer.kernels.machinery.numba_tools import compiled, f32, inlined, ones_in, u64
from isolayer.kernels.machinery.threads import Threads
from isolayer.kernels.sparse_matmul import tiles
from isolayer.kernels.sparse_matmul.tiles import Connections
from isolayer.spec.ir.values import Array

_WORD = 64
_AT_ONCE = 4  # bits that are listed with no test, since the processor cannot foresee a word's count


class Kept(NamedTuple):
    """A mask's bits, and how many are set before each row, and before each word of columns."""

    bits: Array  # a copy, so that no other thread's write can put the counts wrong
    by_row: Array
    by_word: Array


@compiled
def _count(bits: Array, by_row: Array, by_word: Array) -> None:
    for row in range(len(bits)):
        total, words, counts = 0, bits[row], by_word[1:]
        for word in range(len(words)):
            total += ones_in(words[word])
            counts[word] += ones_in(words[word])
        by_row[row + 1] = by_row[row] + total
    for word in range(bits.shape[1]):
        by_word[word + 1] += by_word[word]


def kept_by(mask: Array) -> Kept:
    flags = np.packbits(mask, 1, "little")
    if spare := -flags.shape[1] % 8:
        flags = np.pad(flags, [(0, 0), (0, spare)])
    bits = flags.view("<u8")
    kept = Kept(bits, *(np.zeros(size + 1, np.int64) for size in bits.shape))
    _count(*kept)
    return kept


@compiled
def _listed(bits: Array, count: int) -> tuple[Array, Array]:
    """Where each row starts, and the column of each bit that is set."""
    starts, columns = np.zeros(len(bits) + 1, np.int64), np.empty(count + _AT_ONCE, np.uint32)
    end = u64(0)
    for row in range(len(bits)):
        for word in range(bits.shape[1]):
            flags, at = bits[row, word], end
            end += u64(ones_in(flags))
            while True:
                for _ in range(_AT_ONCE):
                    columns[at] = word * _WORD + ones_in(~flags & (flags - u64(1)))
                    flags, at = flags & (flags - u64(1)), at + u64(1)
                if not flags:
                    break
        starts[row + 1] = end
    return starts, columns[:count]


@inlined
def _values(weight: Array, starts: Array, columns: Array) -> Array:
    values = np.empty(len(columns), f32)
    for row in range(len(weight)):
        weights = weight[row]
        for at in range(u64(starts[row]), u64(starts[row + 1])):
            values[at] = weights[columns[at]]
    return values


@compiled
def _by_output(weight: Array, kept: Kept, first: int, stop: int) -> Connections:
    """Those of some words of columns."""
    starts, columns = _listed(kept.bits[:, first:stop], kept.by_word[stop] - kept.by_word[first])
    band = weight[:, first * _WORD : stop * _WORD]
    found, ends = _values(band, starts, columns), np.zeros(band.shape[1] + 2, np.int64)
    counts, free = ends[2:], ends[1:]
    for at in range(len(columns)):
        counts[columns[at]] += 1
    for column in range(band.shape[1]):
        free[column + 1] += free[column]
    rows, values = np.empty_like(columns), np.empty_like(found)
    for row in range(len(band)):
        for at in range(u64(starts[row]), u64(starts[row + 1])):
            place = u64(free[columns[at]])
            free[columns[at]] += 1
            rows[place], values[place] = row, found[at]
    return Connections(first * _WORD, ends[:-1], rows, values)


@compiled
def _by_input(weight: Array, kept: Kept, first: int, stop: int) -> Connections:
    starts, columns = _listed(kept.bits[first:stop], kept.by_row[stop] - kept.by_row[first])
    return Connections(first, starts, columns, _values(weight[first:stop], starts, columns))


@compiled
def _spread(by_input: Connections, values: Array, matrix: Array) -> None:
    first, starts, columns, _ = by_input
    for own in range(len(starts) - 1):
        row = matrix[first + own]
        for j in range(len(row)):
            row[j] = 0
        for at in range(u64(starts[own]), u64(starts[own + 1])):
            row[columns[at]] = values[at]


def multiply(
    x: Array, weight: Array, kept: Kept, y: Array, finish: Callable[[slice], None], threads: Threads
) -> None:
    inputs = tiles.tiled(x, threads)

    def work(first: int, stop: int) -> None:
        tiles.multiply(inputs, _by_output(weight, kept, first, stop), y)
        finish(slice(first * _WORD, stop * _WORD))

    tiles.in_pieces(work, kept.by_word, 16 * _WORD, 4 + len(x) // 8, threads)


def pull_back(
    x: Array,
    weight: Array,
    kept: Kept,
    upstream: Array,
    of_x: Array,
    of_weight: Array | None,
    threads: Threads,
) -> None:
    cotangents = tiles.tiled(upstream, threads)

    def work(first: int, stop: int) -> None:
        by_input = _by_input(weight, kept, first, stop)
        if of_weight is None:
            tiles.multiply(cotangents, by_input, of_x)
        else:
            _spread(by_input, tiles.pull_back(cotangents, by_input, x, of_x), of_weight)

    tiles.in_pieces(work, kept.by_row, 8 + kept.bits.shape[1] // 2, 4 + len(x) // 4, threads)
