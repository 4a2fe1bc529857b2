"""Kinds of array that find faults. A style makes an array like a given one, at its scale."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from isolayer.spec import SpecError
from isolayer.spec.fields import ArrayField
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array

Style: TypeAlias = Callable[[np.random.Generator, Array], Array]
# The least and the greatest value, or a function that takes any array into the domain.
Domain: TypeAlias = tuple[float, float] | Callable[[Array], ArrayLike]


def _scale(like: Array) -> float:
    """The root mean square, or 1 in place of 0."""
    size = float(np.sqrt(np.mean(like.astype(float) ** 2))) if like.size else 0.0
    return size or 1.0


def normal(rng: np.random.Generator, like: Array) -> Array:
    return _scale(like) * rng.normal(size=like.shape)


def tiny(rng: np.random.Generator, like: Array) -> Array:
    """Small enough for an eps to matter."""
    return normal(rng, like) / 512


def large(rng: np.random.Generator, like: Array) -> Array:
    return normal(rng, like) * 4


def offset(rng: np.random.Generator, like: Array) -> Array:
    """A variance that is taken in one pass drowns in it."""
    return normal(rng, like) + 1024 * _scale(like)


def positive(rng: np.random.Generator, like: Array) -> Array:
    return _scale(like) * rng.uniform(0.25, 2, like.shape)


def tied(rng: np.random.Generator, like: Array) -> Array:
    """Few distinct values, zero among them. Sums of these are exact, so ties stay exact."""
    return 2.0 ** np.round(np.log2(_scale(like))) * rng.integers(-2, 3, like.shape)


def mostly_zero(rng: np.random.Generator, like: Array) -> Array:
    return np.where(rng.random(like.shape) < 0.3, normal(rng, like), 0)


def unchanged(rng: np.random.Generator, like: Array) -> Array:
    return like


def kinks(numbers: Sequence[float] = ()) -> Style:
    """Where functions bend or step, and the spec's own numbers, such as the bounds of a clip."""
    own = [number for number in numbers if abs(number) <= 64 and number * 256 % 1 == 0]
    points = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 6, *own, *own]
    return lambda rng, like: rng.choice(points, like.shape)


def _flags(share: float) -> Style:
    return lambda rng, like: rng.random(like.shape) < share


def _dead_rows(axis: int) -> Style:
    """Some rows are false all along this axis."""

    def style(rng: np.random.Generator, like: Array) -> Array:
        rows = like.sum(axis, keepdims=True).shape if like.ndim else ()
        return (rng.random(like.shape) < 0.7) & (rng.random(rows) < 0.6)

    return style


def _integers(low: int, high: int) -> Style:
    return lambda rng, like: rng.integers(low, high, like.shape)


FLAGS = (*[_flags(0.5)] * 2, _dead_rows(-1), _flags(0.9), _flags(0), _flags(1), _dead_rows(0))
INTEGERS = (_integers(0, 2), _integers(0, 3), _integers(-4, 9))
NUMBERS = (unchanged, positive, positive, normal, tied)  # for a `float`, which is often a scale


def of_integers(stored: str) -> tuple[Style, ...]:
    """For an argument that names its kind of int. Both ends of a small one occur."""
    limits = np.iinfo(stored)
    usual = (*INTEGERS[:2], _integers(max(limits.min, -4), 9))
    if limits.bits > 16:
        return usual
    ends = [limits.min, limits.max, limits.max, 0, 1]
    whole = _integers(limits.min, limits.max + 1)
    return (*usual, whole, lambda rng, like: rng.choice(ends, like.shape), whole)


def of_argument(dtype: str, numbers: Sequence[float] = ()) -> tuple[Style, ...]:
    floats = normal, tiny, kinks(numbers), positive, mostly_zero, large, tied
    return {dtypes.INT: INTEGERS, dtypes.BOOL: FLAGS}.get(dtype, floats)


def of_field(field: ArrayField) -> tuple[Style, ...]:
    if field.dtype == dtypes.INT:
        return (unchanged,)  # they are usually indices
    if field.dtype == dtypes.BOOL:
        return FLAGS
    if field.role == "buffer":
        return (positive, unchanged)  # they are often variances or scales
    return (normal, tied, unchanged, normal)


def check_domain(name: str, domain: object) -> None:
    ends = domain if isinstance(domain, tuple | list) and len(domain) == 2 else None
    is_interval = ends and all(isinstance(x, Real) for x in ends) and ends[0] <= ends[1]
    if not (is_interval or callable(domain)):
        raise SpecError(
            f"the domain of {name} is {domain!r}. Give the least and the greatest value, as in "
            "(0, 1), or a function that takes an array into the domain."
        )


def within(domain: Domain, x: Array, rng: np.random.Generator) -> Array:
    """Maps an array into a domain. Equal floats stay equal, and an interval's bounds occur."""
    if callable(domain):
        narrowed = np.asarray(domain(x))
        if narrowed.shape != x.shape:
            raise SpecError(f"a domain's function turned shape {x.shape} into {narrowed.shape}.")
        return narrowed.astype(x.dtype)
    low, high = domain
    if low == -high and math.isinf(high):
        inside = x
    elif math.isinf(high):
        inside = low + np.abs(x)
    elif math.isinf(low):
        inside = high - np.abs(x)
    elif x.dtype.kind in "bi":
        inside = rng.integers(math.ceil(low), math.floor(high) + 1, x.shape)
    else:
        inside = low + (high - low) * np.abs((x.astype(float) / 4 + 1.5) % 2 - 1)
    return np.asarray(inside).astype(x.dtype)
