"""The masked product on a CPU. Each pass reads the mask anew, and picks its strategy by it."""

from collections.abc import Sequence
from types import ModuleType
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


def _strategy(x: Array, mask: Array, is_finite: object) -> tuple[ModuleType, Any]:
    """The quickest module for the product, and the mask as that takes it."""
    if len(x) <= _FEW_ROWS:
        return streaming, mask
    kept = sparse.kept_by(mask)
    cost = kept.by_row[-1] * (_FINDING + _MULTIPLYING * (len(x) + -len(x) % LANES))
    # A masked weight times infinity is NaN, which visiting only the kept ones would miss.
    return (sparse, kept) if is_finite and cost < mask.size * (_MASKING + len(x)) else (dense, mask)


def _as_rows(x: Any) -> Any:
    return None if x is None else x.reshape(-1, x.shape[-1])


def run(*arrays: Any, then: str | None, transposed: bool = False, threads: Threads) -> None:
    x, weight, bias, mask, y, slope = map(_as_rows, arrays)
    given = _NO_BIAS if bias is None else bias[0], y, y if slope is None else slope

    def finish(columns: slice) -> None:
        activations.finish(activations.NAMES.index(then), *given, columns.start, columns.stop)

    strategy, kept = _strategy(x, mask, np.isfinite(x).all())
    strategy.multiply(x, weight, kept, y, transposed, finish, threads)


def _before_activation(upstream: Array, slope: Array, threads: Threads) -> Array:
    gradient = np.empty_like(upstream)

    def work(at: slice) -> None:
        activations.pull_back(upstream[at].ravel(), slope[at].ravel(), gradient[at].ravel())

    threads.for_rows(work, len(gradient), gradient.shape[1] // 4)
    return read_only(gradient)


def run_backward(
    *arrays: Any, transposed: bool = False, threads: Threads, needed: Sequence[bool]
) -> None:
    x, weight, _, mask, slope, upstream, of_x, of_weight, of_bias = map(_as_rows, arrays)
    if slope is not None:
        upstream = _before_activation(upstream, slope, threads)
    sums = upstream.sum(0)
    if of_bias is not None:
        of_bias[...] = sums
    needs_x, needs_weight, _ = needed
    strategy, kept = _strategy(upstream, mask, np.isfinite(sums).all())
    if strategy is sparse and needs_weight:
        gradients = of_x if needs_x else of_x[:0], of_weight
        sparse.pull_back(x, weight, kept, upstream, gradients, transposed, threads)
        return
    if needs_x:
        strategy.multiply(upstream, weight, kept, of_x, not transposed, lambda _: None, threads)
    if needs_weight:
        left, right = (upstream, x) if transposed else (x, upstream)
        strategy.correlate(left, right, mask, of_weight, threads)
