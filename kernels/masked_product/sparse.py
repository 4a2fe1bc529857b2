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
def _by_column(weight: Array, kept: Kept, first: int, stop: int) -> Connections:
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
def _by_row(weight: Array, kept: Kept, first: int, stop: int) -> Connections:
    starts, columns = _listed(kept.bits[first:stop], kept.by_row[stop] - kept.by_row[first])
    return Connections(first, starts, columns, _values(weight[first:stop], starts, columns))


@inlined
def _clear(row: Array) -> None:
    for j in range(len(row)):
        row[j] = 0


@compiled
def _spread(connections: Connections, values: Array, by_row: bool, matrix: Array) -> None:
    """Fills the connections' own rows, or columns."""
    first, starts, others, _ = connections
    stop = first + len(starts) - 1
    for row in range(0 if by_row else len(matrix)):
        _clear(matrix[row, first:stop])
    for own in range(first, stop):
        if by_row:
            _clear(matrix[own])
        line = matrix[own, :] if by_row else matrix[:, own]
        for at in range(u64(starts[own - first]), u64(starts[own - first + 1])):
            line[others[at]] = values[at]


def _in_pieces(
    work: Callable[[Connections], None],
    weight: Array,
    kept: Kept,
    by_row: bool,
    rows: int,
    threads: Threads,
) -> None:
    listed, starts = (_by_row, kept.by_row) if by_row else (_by_column, kept.by_word)
    fixed = 8 + kept.bits.shape[1] // 2 if by_row else 8 * _WORD + len(weight) // 2
    tiles.in_pieces(lambda *span: work(listed(weight, kept, *span)), starts, fixed, rows, threads)


def multiply(
    x: Array,
    weight: Array,
    kept: Kept,
    y: Array,
    transposed: bool,
    finish: Callable[[slice], None],
    threads: Threads,
) -> None:
    inputs = tiles.tiled(x, threads)

    def work(by_output: Connections) -> None:
        tiles.multiply(inputs, by_output, y)
        finish(slice(by_output.first, by_output.first + len(by_output.starts) - 1))

    _in_pieces(work, weight, kept, transposed, len(x), threads)


def pull_back(
    x: Array,
    weight: Array,
    kept: Kept,
    upstream: Array,
    gradients: tuple[Array, Array],
    transposed: bool,
    threads: Threads,
) -> None:
    cotangents, (of_x, of_weight) = tiles.tiled(upstream, threads), gradients

    def work(by_input: Connections) -> None:
        _spread(by_input, tiles.pull_back(cotangents, by_input, x, of_x), not transposed, of_weight)

    _in_pieces(work, weight, kept, not transposed, len(x), threads)
