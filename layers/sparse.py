"""A fully connected layer that stores only its connections."""

import itertools
import math
from typing import Any

import numpy as np

from isolayer.layers.activation import Activation, resolve
from isolayer.layers.options import check_count
from isolayer.spec import (
    Buffer,
    Layer,
    SpecError,
    Tensor,
    Trainable,
    buffer,
    init,
    ops,
    shaped,
    static,
    trainable,
)


class SparseLinear(Layer):
    """`activation(x @ W + bias)`, where `W[rows[i], columns[i]] += values[i]`.

    `connections` is a count, which is drawn from the seed with no repeats, or `(rows, columns)`.
    Nothing that it holds or computes has the size of `W`.

    >>> spec = layers.SparseLinear(2, 3, connections=([0, 1], [2, 2]), values=[1, 10])
    >>> lower(spec, "numpy")([1, 2])
    array([ 0.,  0., 21.])
    """

    n_in: int = static()
    n_out: int = static()
    connections: Any = static()  # once the layer is made, their count
    activation: Activation = static(default=None)
    rows: Buffer = buffer("connections", dtype=int, default=init.positions("n_in", "n_out", 0))
    columns: Buffer = buffer("connections", dtype=int, default=init.positions("n_in", "n_out", 1))
    values: Trainable = trainable("connections", default=init.normal("_deviation"))
    bias: Trainable = trainable("n_out", default=init.zeros)

    def __post_init__(self) -> None:
        check_count("n_in", self.n_in)
        check_count("n_out", self.n_out)
        resolve(self.activation)
        if np.iterable(self.connections):
            rows, columns = _two_lists(self.connections)
            for axis, (name, ends) in enumerate({"rows": rows, "columns": columns}.items()):
                _check_agreement(name, getattr(self, name), axis, ends)
                ends.flags.writeable = False
                object.__setattr__(self, name, ends)
            object.__setattr__(self, "connections", len(rows))
        check_count("connections", self.connections, least=0)
        if not np.iterable(self.rows) and self.connections > self.n_in * self.n_out:
            raise SpecError(
                f"field 'connections' is {self.connections}, which is more than fit in "
                f"{self.n_in} x {self.n_out}. Give at most {self.n_in * self.n_out}."
            )

    @property
    def _deviation(self) -> float:
        """Glorot's, for the connections that an input and an output have on average."""
        return math.sqrt(2 / max(self.connections / self.n_in + self.connections / self.n_out, 2))

    @shaped("... n_in")
    def forward(self, x: Tensor) -> Tensor:
        y = ops.sparse_matmul(x, self.values, self.rows, self.columns, self.n_out)
        return resolve(self.activation)(y if self.bias is None else y + self.bias)


def _check_agreement(name: str, given: Any, axis: int, ends: Any) -> None:
    if isinstance(given, np.ndarray):
        # An edit of `connections` passes on the old layer's own arrays, which are frozen.
        is_default = given.flags.owndata and not given.flags.writeable
    else:
        is_default = not np.iterable(given) and given == init.positions("n_in", "n_out", axis)
    if not (is_default or np.array_equal(given, ends)):
        raise SpecError(
            f"field {name!r} differs from the {name} in 'connections'. Leave it out, or give "
            "'connections' as a count."
        )


def _two_lists(connections: Any) -> list[Any]:
    try:
        lists = [*map(np.asarray, itertools.islice(connections, 3))]  # enough to tell too many
    except ValueError:  # they are ragged
        lists = []
    if len(lists) != 2 or any(x.ndim != 1 or (x.size and x.dtype.kind not in "iu") for x in lists):
        raise SpecError(
            "field 'connections' is neither a count nor (rows, columns). Give two lists of ints, "
            "as np.nonzero(mask) does."
        )
    if len(lists[0]) != len(lists[1]):
        raise SpecError(
            f"field 'connections' has {len(lists[0])} rows and {len(lists[1])} columns. "
            "Give one of each for every connection."
        )
    return [each.astype(np.int64) for each in lists]
