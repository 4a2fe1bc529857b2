"""The masked product on a CPU. Each pass reads the mask anew, and picks its strategy by it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from isolayer.kernels.machinery.lanes import LANES
from isolayer.kernels.machinery.threads import Threads
from isolayer.kernels.masked_product import activations, dense, sparse, streaming
from isolayer.spec.ir.values import Array

_FEW_ROWS = 4
# In the time of one row's product with one weight by BLAS: what one kept weight costs to find, and
# for each row of a tile; and what any weight costs to mask and to pack for BLAS.
_FINDING, _MULTIPLYING, _MASKING = 400, 2.4, 48


def _kept_if_sparse(x: Array, mask: Array) -> Array | None:
    """The mask's bits, if it is quicker to visit only the kept weights, and gives the same."""
    rows, bits = len(x), sparse.packed(mask)
    by_connections = sparse.count(bits) * (_FINDING + _MULTIPLYING * (rows + -rows % LANES))
    # An infinity times a masked weight is NaN.
    is_sparse = by_connections < mask.size * (_MASKING + rows) and np.isfinite(x).all()
    return bits if is_sparse else None


def _as_rows(x: Any) -> Any:
    return None if x is None else x.reshape(-1, x.shape[-1])


def run(*arrays: Any, then: str | None, threads: Threads) -> None:
    x, weight, bias, mask, y, slope = map(_as_rows, arrays)
    if len(x) <= _FEW_ROWS:
        streaming.multiply(x, weight, mask, y, threads)
    elif (bits := _kept_if_sparse(x, mask)) is not None:
        sparse.multiply(x, weight, bits, y, threads)
    else:
        dense.multiply(x, weight, mask, y, threads)

    def finish(at: slice) -> None:
        if bias is not None:
            y[at] += bias
        if then:
            activations.activate(activations.NAMES.index(then), y[at].ravel(), slope[at].ravel())

    with np.errstate(all="ignore"):
        threads.for_rows(finish, len(y), y.shape[1] // (1 if then else 8))


def run_backward(*arrays: Any, threads: Threads, needed: Sequence[bool]) -> None:
    x, weight, _, mask, slope, upstream, *gradients = map(_as_rows, arrays)
    of_x, of_weight, of_bias = (
        g if own else None for g, own in zip(gradients, needed, strict=True)
    )
    if slope is not None:
        after, upstream = upstream, np.empty_like(upstream)
        activations.pull_back(after.ravel(), slope.ravel(), upstream.ravel())
        upstream.flags.writeable = False  # so that Numba compiles for just one kind
    if of_bias is not None:
        of_bias[...] = upstream.sum(0)
    if len(x) <= _FEW_ROWS:
        streaming.pull_back(x, weight, mask, upstream, of_x, of_weight, threads)
    elif (bits := _kept_if_sparse(upstream, mask)) is not None:
        sparse.pull_back(x, weight, bits, upstream, of_x, of_weight, threads)
    else:
        dense.pull_back(x, weight, mask, upstream, of_x, of_weight, threads)
