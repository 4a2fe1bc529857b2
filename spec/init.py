"""Initialisers: `default=init.glorot`, or `default=init.normal(0.02)` for those with arguments."""

from isolayer.spec.initializer import Initializer, checked_number

__all__ = ["bernoulli", "constant", "glorot", "he", "normal", "ones", "uniform", "zeros"]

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


def constant(value: float) -> Initializer:
    """Fills an array with one value.

    >>> lower(layers.Dense(3, 2, bias=init.constant(0.5)), "numpy").bias
    array([0.5, 0.5])
    """
    return Initializer("constant", (checked_number("constant", value),))


def normal(std: float = 1.0) -> Initializer:
    """Draws from a normal distribution with mean 0.

    >>> lower(layers.Dense(99, 99, weight=init.normal(0.02)), "numpy").weight.std().round(2).item()
    0.02
    """
    return Initializer("normal", (checked_number("normal", std, low=0),))


def uniform(low: float = 0.0, high: float = 1.0) -> Initializer:
    """Draws uniformly from `low` up to `high`.

    >>> lower(layers.Dense(1, 9999, bias=init.uniform(2, 4)), "numpy").bias.mean().round(1).item()
    3.0
    """
    low = checked_number("uniform", low)
    return Initializer("uniform", (low, checked_number("uniform", high, low=low)))


def bernoulli(p: float = 0.5) -> Initializer:
    """Draws bools that are true with probability `p`, as for a mask.

    >>> lower(layers.MaskedDense(99, 99, init.bernoulli(0.2)), "numpy").mask.mean().round(1).item()
    0.2
    """
    return Initializer("bernoulli", (checked_number("bernoulli", p, low=0, high=1),))
