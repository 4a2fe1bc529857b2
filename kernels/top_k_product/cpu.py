"""Top-k and a sparse product in Numba."""

import math
from typing import Any

import numba
import numpy as np

from isolayer.kernels.keep_top_k import INFINITY_BITS
from isolayer.kernels.keep_top_k.cpu import SAMPLE, select
from isolayer.kernels.machinery.numba_tools import compiled, inlined
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.ir.values import Array

_RUN = 64  # keys that are skipped together if none of them is kept


@compiled
def _choose(bits: Array, indices: Array, infinity: int, magnitude: bool) -> None:
    width, k = bits.shape[1], indices.shape[1]
    keys, sample = np.empty(width, bits.dtype), np.empty(SAMPLE, bits.dtype)
    threshold = np.int64(0)
    for row in range(len(bits)):
        threshold, end = select(bits[row], keys, sample, k, threshold, infinity, magnitude)
        least, count = keys.dtype.type(threshold), 0
        for start in range(0, width, _RUN):
            run, reaching = keys[start : start + _RUN], np.int32(0)
            for i in range(len(run)):
                reaching = np.int32(reaching + (run[i] >= least))
            for i in range(len(run) if reaching else 0):
                if run[i] >= least and (run[i] > least or start + i < end):
                    indices[row, count] = start + i
                    count += 1


@inlined
def _fill(total: Array) -> None:
    for j in range(len(total)):
        total[j] = 0


@inlined
def _add(total: Array, factor: float, row: Array) -> None:
    for j in range(len(total)):
        total[j] += factor * row[j]


@numba.njit(fastmath={"reassoc", "contract"})
def _dot(a: Array, b: Array) -> Any:
    total = a.dtype.type(0)
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@compiled
def _multiply(x: Array, weight: Array, indices: Array, y: Array) -> None:
    for row in range(len(x)):
        _fill(y[row])
        for index in indices[row]:
            _add(y[row], x[row, index], weight[index])


@compiled
def _of_x(weight: Array, indices: Array, cotangent: Array, of_x: Array) -> None:
    for row in range(len(of_x)):
        _fill(of_x[row])
        for index in indices[row]:
            of_x[row, index] = _dot(weight[index], cotangent[row])


@compiled
def _of_weight(x: Array, indices: Array, cotangent: Array, first: int, of_weight: Array) -> None:
    """For the matrix's rows from `first` on."""
    _fill(of_weight.reshape(-1))
    for row in range(len(x)):
        for index in indices[row]:
            if first <= index < first + len(of_weight):
                _add(of_weight[index - first], x[row, index], cotangent[row])


def _as_rows(*arrays: Array) -> list[Array]:
    return [array.reshape(math.prod(array.shape[:-1]), array.shape[-1]) for array in arrays]


def run(x: Array, weight: Array, y: Array, indices: Array, *, by: str, threads: Threads) -> None:
    if not 1 <= indices.shape[-1] <= x.shape[-1]:  # Numba checks no index
        raise ValueError(f"cannot keep {indices.shape[-1]} entries of {x.shape}")
    x, y, indices = _as_rows(x, y, indices)
    bits, infinity = x.view(f"i{x.itemsize}"), INFINITY_BITS[x.dtype.name]

    def work(at: slice) -> None:
        _choose(bits[at], indices[at], infinity, by == "magnitude")
        _multiply(x[at], weight, indices[at], y[at])

    threads.for_rows(work, *x.shape)


def run_backward(*arrays: Array, threads: Threads) -> None:
    x, weight, indices, cotangent, of_x, of_weight = _as_rows(*arrays)
    threads.for_rows(lambda at: _of_x(weight, indices[at], cotangent[at], of_x[at]), *x.shape)
    threads.for_rows(
        lambda at: _of_weight(x, indices, cotangent, at.start, of_weight[at]), *weight.shape
    )
