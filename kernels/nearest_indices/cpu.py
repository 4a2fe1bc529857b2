"""Neighbour search in Numba. The distances of a small tile are summed in vector registers."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from isolayer.kernels.machinery.numba_tools import compiled, f32, i32, inlined
from isolayer.kernels.machinery.threads import Threads
from isolayer.kernels.nearest_indices import INFINITY_BITS, NO_KEY
from isolayer.spec.ir.values import Array

_QUERIES, _LANES = 4, 16  # a tile, which fills eight registers of 256 bits
_BLOCK = 64  # queries that share one pass over the other points


@intrinsic
def _tile(typer: Any, queries: Any, panel: Any, width: Any, limits: Any, found: Any) -> Any:
    """Gives the bits of the distances, and flags those that are not above their query's limit.

    Its arguments are the addresses of [queries, width], [width, lanes], [queries] and
    [queries, lanes]. LLVM would not keep the sums of a loop in Numba in registers.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        queries, panel, width, limits, found = arguments
        floats, ints = (ir.VectorType(kind, _LANES) for kind in (ir.FloatType(), ir.IntType(32)))
        word = width.type

        def at(address: Any, kind: Any, index: Any) -> Any:
            return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])

        def spread(vector: Any, address: Any, index: Any) -> Any:
            scalar = builder.load(at(address, vector.element, index))
            single = builder.insert_element(vector(None), scalar, ints.element(0))
            return builder.shuffle_vector(single, single, ints(None))

        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(_QUERIES)]
        with cgutils.for_range(builder, width) as loop:
            others = builder.load(at(panel, floats, loop.index), align=4)
            for query, total in enumerate(sums):
                index = builder.add(builder.mul(width, word(query)), loop.index)
                step = builder.fsub(spread(floats, queries, index), others)
                square = builder.fmul(step, step, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), square, flags=["contract"]), total)
        flags, infinity = word(0), ints([INFINITY_BITS] * _LANES)
        for query, total in enumerate(sums):
            bits = builder.bitcast(builder.load(total), ints)
            bits = builder.select(builder.icmp_unsigned("<", bits, infinity), bits, infinity)
            builder.store(bits, at(found, ints, word(query)), align=4)
            is_near = builder.icmp_signed("<=", bits, spread(ints, limits, word(query)))
            lanes = builder.zext(builder.bitcast(is_near, ir.IntType(_LANES)), word)
            flags = builder.or_(flags, builder.shl(lanes, word(query * _LANES)))
        return flags

    return types.int64(*[types.int64] * 5), generate


@intrinsic
def _lowest_flag(typer: Any, flags: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


@inlined
def _offer(best: Array, query: int, key: int) -> None:
    at = best.shape[1] - 1
    if key < best[query, at]:
        while at and best[query, at - 1] > key:
            best[query, at] = best[query, at - 1]
            at -= 1
        best[query, at] = key


@compiled
def _search(
    points: Array, panels: Array, size: int, stride: int, first: int, indices: Array
) -> None:
    """For the points from `first` on, of all sets together."""
    n, width, count = points.shape[1], points.shape[2], indices.shape[1]
    queries, best = np.zeros((_BLOCK, width), f32), np.empty((_BLOCK, count), np.int64)
    limits, found = np.empty(_BLOCK, i32), np.empty(_QUERIES * _LANES, i32)
    done = 0
    while done < len(indices):
        group, start = divmod(first + done, n)
        taken = min(_BLOCK, n - start, len(indices) - done)
        for query in range(_BLOCK):
            limits[query] = INFINITY_BITS if query < taken else -1
        for query in range(taken):
            for axis in range(width):
                queries[query, axis] = points[group, start + query, axis]
            for rank in range(count):
                best[query, rank] = NO_KEY
        panel = start // _LANES % panels.shape[1]
        for _ in range(panels.shape[1]):
            address = panels[group, panel].ctypes.data
            for top in range(0, taken, _QUERIES):
                own, limit = queries.ctypes.data + 4 * top * width, limits.ctypes.data + 4 * top
                flags = _tile(
                    np.int64(own),
                    np.int64(address),
                    width,
                    np.int64(limit),
                    np.int64(found.ctypes.data),
                )
                while flags:
                    cell = _lowest_flag(flags)
                    flags &= flags - 1
                    query, index = top + cell // _LANES, panel * _LANES + cell % _LANES
                    if index < size:
                        _offer(best, query, np.int64(found[cell]) << 32 | index)
                        limits[query] = best[query, count - 1] >> 32
            panel = (panel + stride) % panels.shape[1]
        for query in range(taken):
            for rank in range(count):
                indices[done + query, rank] = best[query, rank] & 0xFFFF_FFFF
        done += taken


def run(points: Array, among: Array, indices: Array, count: int, threads: Threads) -> None:
    *lead, size, width = among.shape
    # A TensorFlow graph may run this before its own checks, and Numba checks no index.
    if not 1 <= count <= size:
        raise ValueError(f"cannot find {count} neighbours of {points.shape} among {among.shape}")
    sets, panels = math.prod(lead), -(-size // _LANES)
    padded = np.full((sets, panels * _LANES, width), np.inf, f32)
    padded[:, :size] = among.reshape(sets, size, width)
    packed = np.ascontiguousarray(padded.reshape(sets, panels, _LANES, width).swapaxes(2, 3))
    queries = points.reshape(sets, points.shape[-2], width)
    # In order, sorted points would each displace the one before.
    stride = next(s for s in range(int(0.618 * panels), 2 * panels) if math.gcd(s, panels) == 1)
    flat = indices.reshape(-1, count)

    def work(rows: slice) -> None:
        _search(queries, packed, size, stride, rows.start, flat[rows])

    threads.for_rows(work, len(flat), size * (width + 8) // 32)
