"""The masked product on a CPU. Each pass reads the mask anew, and picks its strategy by it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from isolayer.kernels.machinery.host import read_only
from isolayer.kernels.machinery.lanes import LANES
from isolayer.kernels.machinery.threads import Threads
from isolayer.kernels.masked_product import activations, dense, sparse, streaming
from isolayer.spec.ir.values import Array

_FEW_ROWS = 4
_NO_BIAS = read_only(np.empty(0, np.float32))
# In the time of one row's product with one weight by BLAS: what a kept weight costs to find, and
# then for each row of a tile; and what any weight costs to mask and to pack for BLAS.
_FINDING, _MULTIPLYING, _MASKING = 360, 2.2, 36


def _kept_if_sparse(rows: int, mask: Array, is_finite: object) -> sparse.Kept | None:
    """If it is quicker to visit only those, and the same: a masked weight times infinity is NaN."""
    kept = sparse.kept_by(mask)
    cost = kept.by_row[-1] * (_FINDING + _MULTIPLYING * (rows + -rows % LANES))
    return kept if is_finite and cost < mask.size * (_MASKING + rows) else None


def _as_rows(x: Any) -> Any:
    return None if x is None else x.reshape(-1, x.shape[-1])


def run(
    x: Array, weight: Array, bias: Any, *others: Any, then: str | None, threads: Threads
) -> None:
    x, mask, y, slope = map(_as_rows, (x, *others))
    given = _NO_BIAS if bias is None else bias, y, y if slope is None else slope

    def finish(columns: slice) -> None:
        activations.finish(activations.NAMES.index(then), *given, columns.start, columns.stop)

    if len(x) <= _FEW_ROWS:
        streaming.multiply(x, weight, mask, y, threads)
        finish(slice(0, y.shape[1]))
    elif kept := _kept_if_sparse(len(x), mask, np.isfinite(x).all()):
        sparse.multiply(x, weight, kept, y, finish, threads)
    else:
        dense.multiply(x, weight, mask, y, finish, threads)


def _before_activation(upstream: Array, slope: Array, threads: Threads) -> Array:
    gradient = np.empty_like(upstream)

    def work(at: slice) -> None:
        activations.pull_back(upstream[at].ravel(), slope[at].ravel(), gradient[at].ravel())

    threads.for_rows(work, len(gradient), gradient.shape[1] // 4)
    return read_only(gradient)


def run_backward(*arrays: Any, threads: Threads, needed: Sequence[bool]) -> None:
    x, weight, _, mask, slope, upstream, of_x, of_weight, of_bias = map(_as_rows, arrays)
    if slope is not None:
        upstream = _before_activation(upstream, slope, threads)
    sums = upstream.sum(0)
    if of_bias is not None:
        of_bias[...] = sums
    wanted = of_x if needed[0] else None, of_weight if needed[1] else None
    if len(x) <= _FEW_ROWS:
        streaming.pull_back(x, weight, mask, upstream, *wanted, threads)
    elif kept := _kept_if_sparse(len(x), mask, np.isfinite(sums).all()):
        sparse.pull_back(x, weight, kept, upstream, of_x, wanted[1], threads)
    else:
        dense.pull_back(x, weight, mask, upstream, *wanted, threads)
