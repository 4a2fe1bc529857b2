"""A product in which each row has a matrix of its choice, as in a mixture of experts."""

import math

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import agree, agree_shapes, demand, show, with_rank
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ops.creation import arange, ones, zeros
from isolayer.spec.ops.cumulative import cumsum
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.indexing import GATHER, guarded
from isolayer.spec.ops.kernels import kernel, with_trials
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.padding import pad
from isolayer.spec.ops.record import Operand, as_tensor, errors_of, promoted, trial
from isolayer.spec.ops.scatters import ADD_AT
from isolayer.spec.ops.sorting import argsort
from isolayer.spec.tensor import Tensor


def _check_shapes(x: Tensor, weights: Tensor, ids: Tensor) -> None:
    message = f"the weights have shape {show(weights.shape)}. Give [groups, n_in, n_out]."
    groups, n_in, _ = with_rank(weights.type.shape, 3, message)
    demand(groups >= 1, "the weights hold no matrix. Give them one for each group.")
    message = (
        f"x has shape {show(x.shape)}, and the weights {show(weights.shape)}. Give [..., n_in] and "
        "[groups, n_in, n_out]: check the sizes, or transpose the weights with .mT."
    )
    demand(x.ndim >= 1, message)
    agree(x.shape[-1], n_in, message)
    message = (
        f"x has shape {show(x.shape)}, and the ids {show(ids.shape)}. Give one id for each row: "
        "x's shape without its last axis."
    )
    agree_shapes(tuple(x.shape[:-1]), ids.type.shape, message)


def _at(x: Tensor, indices: Tensor) -> Tensor:
    """For indices that are in range by construction."""
    return GATHER(x, indices, axis=0)


def _tally(indices: Tensor, size: Extent) -> Tensor:
    return ADD_AT(zeros(size, int), indices, ones(indices.shape, int))


@with_trials(trial(lambda x, w, i: grouped_matmul(x, w, i), "... d", "g d n", "int[...]"))
@kernel(parts="isolayer.kernels.grouped_matmul:kernel")
def _grouped_matmul(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Sorts the rows into padded blocks of one group each, for one batched product.

    Whatever the ids, that takes about two blocks for each group, and twice the rows.
    """
    _check_shapes(x, weights, ids)  # so that no part gets ids that would broadcast
    rows, groups, n_in, n_out = ids.size, weights.shape[0], x.shape[-1], weights.shape[2]
    share = rows // groups
    # Neither size is ever 1, for which an export of PyTorch's would need another graph.
    height, blocks = share + 2, (rows + groups * share) // (share + 1) + 2

    group, is_valid = guarded(reshape(ids, (rows,)), groups)
    counts = _tally(group, groups)
    needed = (counts + (height - 1)) // height
    ends = cumsum(needed, 0)
    owners = cumsum(_tally(ends[:-1], blocks), 0)
    padding = needed * height - counts
    order = argsort(group)
    places = ADD_AT(_at(cumsum(padding, 0) - padding, group), order, arange(rows))

    # Padding reads a row of zeros, and so does a row with no group, so neither can leak a NaN.
    sources = ADD_AT(zeros(blocks * height, int), places, where(is_valid, arange(1, rows + 1), 0))
    # A reshape would do, but PyTorch's export cannot prove that its sizes divide.
    sources = _at(sources, arange(blocks)[:, None] * height + arange(height))
    products = _at(pad(reshape(x, (rows, n_in)), {0: (1, 0)}), sources) @ _at(weights, owners)
    y = _at(reshape(products, (blocks * height, n_out)), places)
    return reshape(where(is_valid[:, None], y, math.nan), (*ids.shape, n_out))


def grouped_matmul(x: Operand, weights: Operand, ids: Operand) -> Tensor:
    """`x[i] @ weights[ids[i]]` for each row, with no copy of a matrix for each.

    `x` is [..., n_in], `weights` is [groups, n_in, n_out], and `ids` are ints, [...], in any order.
    A negative id counts from the end. One out of range gives a row of NaN, and no gradient.

    >>> weights = [[[1], [1]], [[1], [10]]]
    >>> run(lambda: ops.grouped_matmul([[1, 2], [3, 4], [5, 6]], weights, [-1, 0, 2]))
    array([[21.], [ 7.], [nan]])
    """
    with errors_of("grouped_matmul"):
        (x, weights), ids = promoted(x, weights, kind="float"), as_tensor(ids)
        if ids.dtype != dtypes.INT:
            raise SpecError(f"the ids have dtype {ids.dtype}. Give each row's group, as an int.")
        _check_shapes(x, weights, ids)
        return _grouped_matmul(x, weights, ids)
