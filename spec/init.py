"""Initialisers: `default=init.glorot`, or `default=init.normal(0.02)` for those with arguments."""

from isolayer.spec.initializer import Initializer, checked_number

__all__ = ["bernoulli", "constant", "glorot", "he", "normal", "ones", "uniform", "zeros"]

zeros = Initializer("zeros")
ones = Initializer("ones")
glorot = Initializer("glorot")
"""Uniform, with variance 2 / (fan_in + fan_out). The last two axes are in and out."""
he = Initializer("he")
"""Uniform, with variance 2 / fan_in."""


def constant(value: float) -> Initializer:
    return Initializer("constant", (checked_number("constant", value),))


def normal(std: float = 1.0) -> Initializer:
    return Initializer("normal", (checked_number("normal", std, low=0),))


def uniform(low: float = 0.0, high: float = 1.0) -> Initializer:
    low = checked_number("uniform", low)
    return Initializer("uniform", (low, checked_number("uniform", high, low=low)))


def bernoulli(p: float = 0.5) -> Initializer:
    """True with probability `p`."""
    return Initializer("bernoulli", (checked_number("bernoulli", p, low=0, high=1),))
