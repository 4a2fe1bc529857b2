"""A product with a matrix that is stored as a list of connections."""

from isolayer.spec.ir.shapes import agree, demand, show, volume, with_rank
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ops.creation import zeros
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.indexing import GATHER, as_indices, demand_reachable, guarded
from isolayer.spec.ops.kernels import kernel, with_trials
from isolayer.spec.ops.manipulation import reshape
from isolayer.spec.ops.record import (
    Operand,
    checked_size,
    errors_of,
    narrowed,
    promoted,
    trial,
    widened,
)
from isolayer.spec.ops.scatters import ADD_AT
from isolayer.spec.tensor import Tensor


def _check_shapes(x: Tensor, n_out: Extent, **lists: Tensor) -> None:
    demand(x.ndim >= 1, "x is a scalar. Give it an axis of inputs.")
    for name, each in lists.items():
        message = f"{name} has shape {show(each.shape)}. Give one entry for each connection."
        [length], count = with_rank(each.type.shape, 1, message), lists["values"].shape[0]
        message = f"{name} has {length} entries, and values {count}. Give lists of one length."
        agree(length, count, message)
    demand(n_out >= 0, f"n_out is {n_out}. Give the number of outputs.")
    demand_reachable(x.shape[-1], lists["rows"])
    demand_reachable(n_out, lists["columns"])


@with_trials(
    trial(
        lambda x, v, i, j: (sparse_matmul(x, v, i, j, 3), sparse_matmul(x, v, j, i, x.shape[-1])),
        "... n",
        "k",
        "int[k]",
        "int[k]",
    )
)
@kernel(parts="isolayer.kernels.sparse_matmul:kernel")
def _sparse_matmul(
    x: Tensor, values: Tensor, rows: Tensor, columns: Tensor, *, n_out: Extent
) -> Tensor:
    _check_shapes(x, n_out, values=values, rows=rows, columns=columns)
    batch, n_in = volume(x.type.shape[:-1]), x.shape[-1]
    (sources, has_source), (targets, has_target) = guarded(rows, n_in), guarded(columns, n_out)
    exists = (has_source & has_target)[:, None]
    # Each factor is zeroed, so that a NaN reaches no gradient through a dropped connection.
    inputs = where(exists, GATHER(widened(reshape(x, (batch, n_in))).T, sources, axis=0), 0)
    terms = inputs * where(exists, widened(values)[:, None], 0)
    sums = ADD_AT(zeros((n_out, batch), terms.dtype), targets, terms)
    return narrowed(reshape(sums.T, (*x.shape[:-1], n_out)), x)


def sparse_matmul(
    x: Operand, values: Operand, rows: Operand, columns: Operand, n_out: Extent
) -> Tensor:
    """`x @ W` for a matrix of `n_out` columns, where `W[rows[i], columns[i]] += values[i]`.

    The connections may come in any order, and duplicates add up. A negative index counts from the
    end, and a connection with one out of range is dropped. An input reaches only the outputs that
    it is connected to, even if it is NaN.

    >>> values, rows, columns = [2, 3, 4], [0, 1, 1], [0, 0, 2]
    >>> run(lambda: ops.sparse_matmul([1, 10], values, rows, columns, n_out=3))
    array([32.,  0., 40.])
    """
    n_out = checked_size("ops.sparse_matmul: n_out", n_out)
    with errors_of("sparse_matmul"):
        x, values = promoted(x, values, kind="float")
        rows, columns = as_indices(rows), as_indices(columns)
        _check_shapes(x, n_out, values=values, rows=rows, columns=columns)
        return _sparse_matmul(x, values, rows, columns, n_out=n_out)
