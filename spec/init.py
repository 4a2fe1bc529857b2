"""Initialisers: `default=init.glorot`, or `default=init.normal(0.02)` for those with arguments.

An argument may name a static field or a property of the layer, as in `init.normal("scale")`.
"""

import math

from isolayer.spec.errors import SpecError
from isolayer.spec.initializer import Initializer, checked_number

__all__ = [
    "bernoulli",
    "constant",
    "glorot",
    "he",
    "normal",
    "ones",
    "orthogonal",
    "positions",
    "truncated_normal",
    "uniform",
    "zeros",
]

zeros = Initializer("zeros")
"""Fills an array with 0, or a bool array with False.

>>> lower(layers.Dense(3, 2, bias=init.zeros), "numpy").bias
array([0., 0.])
"""
ones = Initializer("ones")
"""Fills an array with 1, or a bool array with True.

>>> lower(layers.Dense(3, 2, bias=init.ones), "numpy").bias
array([1., 1.])
"""
glorot = Initializer("glorot")
"""Xavier uniform: the variance is 2 / (fan_in + fan_out). The last two axes are in and out.

>>> lower(layers.Dense(50, 150, weight=init.glorot), "numpy").weight.var().round(3).item()
0.01
"""
he = Initializer("he")
"""Kaiming uniform: the variance is 2 / fan_in.

>>> lower(layers.Dense(50, 150, weight=init.he), "numpy").weight.var().round(2).item()
0.04
"""


def constant(value: float | str) -> Initializer:
    """Fills an array with one value.

    >>> lower(layers.Dense(3, 2, bias=init.constant(0.5)), "numpy").bias
    array([0.5, 0.5])
    """
    return Initializer("constant", (checked_number("constant", value),))


def normal(std: float | str = 1.0) -> Initializer:
    """Draws from a normal distribution with mean 0.

    >>> lower(layers.Dense(99, 99, weight=init.normal(0.02)), "numpy").weight.std().round(2).item()
    0.02
    """
    return Initializer("normal", (checked_number("normal", std, low=0),))


def truncated_normal(std: float | str = 1.0, cutoff: float | str = 2.0) -> Initializer:
    """Draws from `normal(std)`, but only within `cutoff * std` of 0.

    What is left has a smaller deviation: 0.88 `std` by default.

    >>> weight = lower(layers.Dense(99, 99, weight=init.truncated_normal(0.5)), "numpy").weight
    >>> print(f"{weight.max():.2f} {weight.std():.2f}")
    1.00 0.44
    """
    arguments = (checked_number("truncated_normal", x, low=0) for x in (std, cutoff))
    return Initializer("truncated_normal", tuple(arguments))


def orthogonal(gain: float | str = 1.0) -> Initializer:
    """Draws a matrix with orthonormal columns, or rows if those are fewer, and scales it by `gain`.

    The last axis gives the columns, and all the others together the rows.

    >>> weight = lower(layers.Dense(5, 2, weight=init.orthogonal(3)), "numpy").weight
    >>> np.abs(weight.T @ weight).round(3)
    array([[9., 0.], [0., 9.]])
    """
    return Initializer("orthogonal", (checked_number("orthogonal", gain),))


def uniform(low: float | str = 0.0, high: float | str = 1.0) -> Initializer:
    """Draws uniformly from `low` up to `high`.

    >>> lower(layers.Dense(1, 9999, bias=init.uniform(2, 4)), "numpy").bias.mean().round(1).item()
    3.0
    """
    least = -math.inf if isinstance(low, str) else checked_number("uniform", low)
    bounds = checked_number("uniform", low), checked_number("uniform", high, low=least)
    return Initializer("uniform", bounds)


def bernoulli(p: float | str = 0.5) -> Initializer:
    """Draws bools that are true with probability `p`, as for a mask.

    >>> lower(layers.MaskedDense(99, 99, init.bernoulli(0.2)), "numpy").mask.mean().round(1).item()
    0.2
    """
    return Initializer("bernoulli", (checked_number("bernoulli", p, low=0, high=1),))


def positions(n_rows: int | str, n_columns: int | str, axis: int) -> Initializer:
    """Draws distinct positions in a matrix, and gives their rows (`axis=0`) or their columns (1).

    Two fields of one layer get the same positions, in the order of the rows.

    >>> rows, columns = init.positions(2, 2, axis=0), init.positions(2, 2, axis=1)
    >>> model = lower(layers.SparseLinear(9, 9, 4, rows=rows, columns=columns), "numpy")
    >>> model.rows, model.columns
    (array([0, 0, 1, 1]), array([0, 1, 0, 1]))
    """
    arguments = tuple(checked_number("positions", x, low=0) for x in (n_rows, n_columns, axis))
    if axis not in (0, 1) or any(isinstance(x, float) for x in arguments):
        raise SpecError(f"init.positions got {arguments}. Give two sizes, and the axis 0 or 1.")
    return Initializer("positions", arguments)
