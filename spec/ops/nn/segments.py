"""Reductions over the rows that share an id, as over the edges that reach one node of a graph."""

import math

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import (
    TensorType,
    agree,
    agree_shapes,
    around,
    demand,
    show,
    volume,
    with_rank,
)
from isolayer.spec.ir.sizes import Extent, same
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.creation import ones, zeros
from isolayer.spec.ops.elementwise.arithmetic import astype
from isolayer.spec.ops.elementwise.logic import isfinite, isnan, stop_gradient, where
from isolayer.spec.ops.elementwise.piecewise import maximum
from isolayer.spec.ops.elementwise.transcendental import exp
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.indexing import GATHER, as_indices, is_in_range, take, where_along
from isolayer.spec.ops.kernels import kernel, with_trials
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.nn.activations import leaky_relu
from isolayer.spec.ops.record import (
    Op,
    Operand,
    as_tensor,
    checked_size,
    errors_of,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.ops.scatters import ADD_AT
from isolayer.spec.tensor import Tensor


def _check_shapes(x: Tensor, ids: Tensor, count: Extent) -> None:
    message = (
        f"x has shape {show(x.shape)}, and ids {show(ids.shape)}. Give a vector with one id for "
        "each entry of x's first axis."
    )
    demand(x.ndim >= 1, message)
    [length] = with_rank(ids.type.shape, 1, message)
    agree(x.shape[0], length, message)
    demand(count >= 0, "count is negative. Give the number of segments.")


def _checked(x: Tensor, ids: Operand, count: Extent) -> tuple[Tensor, Extent]:
    if (given := as_tensor(ids)).dtype != dtypes.INT and not same(given.size, 0):
        raise SpecError(f"ids must be ints, not {given.type}. Convert them with ops.astype.")
    indices, count = as_indices(ids), checked_size("count", count)
    _check_shapes(x, indices, count)
    return indices, count


def _with_spare(ids: Tensor, count: Extent) -> Tensor:
    """Ids from 0 to `count`. That last segment gets those out of range, and is thrown away."""
    if is_in_range(ids, count):
        return ids
    ids = where(ids < 0, ids + count, ids)
    return where((ids >= 0) & (ids < count), ids, count)


def _totals(x: Tensor, places: Tensor, count: Extent) -> Tensor:
    return ADD_AT(zeros((count + 1, *around(x.type.shape, 0)[2]), x.dtype), places, x)


def _as_matrix(x: Tensor) -> Tensor:
    return reshape(x, (x.shape[0], volume(around(x.type.shape, 0)[2])))


def _numpy_peaks(x: Array, ids: Array, count: int) -> Array:
    least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    peaks = np.full((count, x.shape[1]), least, x.dtype)
    np.maximum.at(peaks, ids, x)
    return peaks


def _torch_peaks(x: TensorType, ids: TensorType, count: Extent) -> str:
    least = "-math.inf" if dtypes.is_float(x.dtype) else "torch.iinfo(DTYPE).min"
    start = f"x.new_full((count, x.shape[1]), {least})"
    return f"iso.maximum_at({start}, ids[:, None].expand_as(x), x)"


def _tensorflow_peaks(x: TensorType, ids: TensorType, count: Extent) -> str:
    """Its own maximum starts from the lowest finite number."""
    peaks = "tf.math.unsorted_segment_max({}, ids, count)".format
    if not dtypes.is_float(x.dtype):
        return peaks("x")
    return f"tf.where({peaks('tf.cast(x > -math.inf, DTYPE)')} > 0, {peaks('x')}, -math.inf)"


_MAXIMA = (
    trial(lambda x, i, like: segment_max(x, i, like.shape[0]), "k ...", "int[k]", "n"),
    trial(lambda x, i: segment_max(x, i, 3), "int[k 2]", "int[k]"),
)

# For a matrix, and ids in range. It has no gradient; backends differ on NaN and on empty segments.
PEAKS = Op(
    "segment_peaks",
    {"x": "number", "ids": "int", "count": "size"},
    lambda x, ids, count: TensorType((count, x.shape[1]), x.dtype),
    _numpy_peaks,
    (None, None, None),
    {
        "torch": _torch_peaks,
        "jax": "jax.ops.segment_max(x, ids, count)",
        "tensorflow": _tensorflow_peaks,
    },
    rounding="exact",
    trials=_MAXIMA,
)


@fused(
    trial(lambda x, i, like: segment_sum(x, i, like.shape[0]), "k ...", "int[k]", "n"),
    trial(lambda x, i: (segment_mean(x, i, 3), segment_sum(i, i, 2)), "k n", "int[k]"),
)
def _segment_sum(x: Tensor, ids: Tensor, *, count: Extent) -> Tensor:
    """A float's sums have at least float32's precision."""
    terms = widened(x) if dtypes.is_float(x.dtype) else x
    return _totals(terms, _with_spare(ids, count), count)[:count]


SEGMENT_SUM = _segment_sum


@kernel(parts="isolayer.kernels.gather_sum:kernel")
def _gather_sum(
    x: Tensor, sources: Tensor, ids: Tensor, weights: Tensor | None, *, count: Extent, fill: float
) -> Tensor:
    """For each id, the sum of its entries' rows of `x`, each times its weights."""
    terms = take(x, sources, 0, fill)
    _check_shapes(terms, ids, count)
    if weights is not None:  # a dropped entry has no gradient, even if its row is NaN
        is_kept = (ids >= -count) & (ids < count)
        terms *= where_along(is_kept, weights, 0, ids.shape, weights.shape[1:])
    return SEGMENT_SUM(terms, ids, count=count)


# Only a rewrite of the graph makes it, so it is not among the ops that have trials.
GATHER_SUM = _gather_sum._op


def segment_sum(x: Operand, ids: Operand, count: Extent) -> Tensor:
    """For each id from 0 to `count - 1`, the sum of the rows of `x` that have it.

    `ids` has one for each row, in any order. A negative one counts from the end, and a row whose
    id is out of range is dropped. An empty segment gives 0. The sum of `x[sources]`, also times
    weights, is one kernel that never holds those rows.

    >>> run(lambda: ops.segment_sum([1, 2, 4, 8], [2, 0, 2, 9], 3))
    array([2, 0, 5])
    """
    with errors_of("segment_sum"):
        [x] = promoted(x, kind="number")
        ids, count = _checked(x, ids, count)
        return narrowed(SEGMENT_SUM(x, ids, count=count), x)


def segment_mean(x: Operand, ids: Operand, count: Extent) -> Tensor:
    """The mean of the rows that have each id, read as in `segment_sum`. An empty segment gives 0.

    >>> run(lambda: ops.segment_mean([1, 2, 4], [2, 0, 2], 3))
    array([2. , 0. , 2.5])
    """
    with errors_of("segment_mean"):
        [x] = promoted(x, kind="float")
        ids, count = _checked(x, ids, count)
        totals = SEGMENT_SUM(x, ids, count=count)
        sizes = SEGMENT_SUM(ones(ids.shape, int), ids, count=count)
        means = _as_matrix(totals) / astype(maximum(sizes, 1), totals.dtype)[:, None]
        return narrowed(reshape(means, totals.shape), x)


def segment_max(x: Operand, ids: Operand, count: Extent) -> Tensor:
    """The largest of the rows that have each id, entry by entry. Ids are read as in `segment_sum`.

    An empty segment gives 0, and one with a NaN gives NaN. Ties share the gradient equally.

    >>> run(lambda: ops.segment_max([-1, -2, -4], [2, 0, 2], 3))
    array([-2,  0, -1])
    """
    with errors_of("segment_max"):
        [x] = promoted(x, kind="number")
        ids, count = _checked(x, ids, count)
        largest = _largest_floats if dtypes.is_float(x.dtype) else _largest_ints
        found = largest(_as_matrix(x), _with_spare(ids, count), count)
        return reshape(found[:count], (count, *around(x.type.shape, 0)[2]))


def _largest_ints(x: Tensor, places: Tensor, count: Extent) -> Tensor:
    sizes = _totals(ones(places.shape, int), places, count)
    return where(sizes[:, None] > 0, PEAKS(x, places, count + 1), 0)


def _largest_floats(x: Tensor, places: Tensor, count: Extent) -> Tensor:
    """The peak, plus the winners' mean distance from it: a 0 that carries the gradient.

    A winner that is not finite counts whole, and so becomes the result.
    """
    entries = widened(x)
    fixed = stop_gradient(entries)
    keys = where(isnan(fixed), math.inf, fixed)
    peaks = PEAKS(keys, places, count + 1)
    wins = keys >= GATHER(peaks, places, axis=0)
    distances = where(wins, entries - where(isfinite(keys), keys, 0), 0)
    ties = _totals(astype(wins, entries.dtype), places, count)
    mean = _totals(distances, places, count) / maximum(ties, 1)
    return narrowed(where((ties > 0) & isfinite(peaks), peaks, 0) + mean, x)


@with_trials(trial(lambda x, i, like: segment_softmax(x, i, like.shape[0]), "k ...", "int[k]", "n"))
@kernel(parts="isolayer.kernels.segment_softmax:kernel")
def _segment_softmax(x: Tensor, ids: Tensor, *, count: Extent) -> Tensor:
    """The softmax of each column of `x`, over the rows that share an id."""
    _check_shapes(x, ids, count)
    places = _with_spare(ids, count)
    is_kept = (places < count)[:, None]
    scores = where(is_kept, widened(x), 0)  # padding may hold anything
    peaks = PEAKS(stop_gradient(scores), places, count + 1)
    powers = exp(scores - GATHER(peaks, places, axis=0))
    shares = powers / GATHER(_totals(powers, places, count), places, axis=0)
    return narrowed(where(is_kept, shares, 0), x)


SEGMENT_SOFTMAX = _segment_softmax._op


@kernel(parts="isolayer.kernels.edge_softmax:kernel")
def _edge_softmax(
    a: Tensor,
    sources: Tensor,
    b: Tensor,
    targets: Tensor,
    ids: Tensor,
    *,
    count: Extent,
    fill: float,
    slope: float,
) -> Tensor:
    """The softmax by ids of `leaky_relu(a[sources] + b[targets])`."""
    first, second = take(a, sources, 0, fill), take(b, targets, 0, fill)
    agree_shapes(first.type.shape, second.type.shape, "the two terms differ in shape.")
    return _segment_softmax(leaky_relu(first + second, slope), ids, count=count)


EDGE_SOFTMAX = _edge_softmax._op  # which a rewrite makes, too


def segment_softmax(x: Operand, ids: Operand, count: Extent) -> Tensor:
    """`softmax` along the first axis, among the rows that share an id. The result is like `x`.

    Ids are read as in `segment_sum`. A row that is dropped gives 0, whatever it holds.

    >>> run(lambda: ops.segment_softmax(np.log([1, 5, 3, 7]), [2, 0, 2, 9], 3))
    array([0.25, 1.  , 0.75, 0.  ])
    """
    with errors_of("segment_softmax"):
        [x] = promoted(x, kind="float")
        ids, count = _checked(x, ids, count)
        return reshape(_segment_softmax(_as_matrix(x), ids, count=count), x.shape)
