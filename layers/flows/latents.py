"""The distributions that a flow maps its data to."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from isolayer.layers.options import check_count, check_positive
from isolayer.layers.precision import wide
from isolayer.spec import Layer, SpecError, Tensor, Trainable, init, ops, shaped, static, trainable


def check_latent(field: str, latent: object) -> None:
    if not all(hasattr(latent, name) for name in ("n", "log_prob", "sample")):
        raise SpecError(f"field {field!r} is {latent!r}. Give Normal(n) or Uniform(n).")


class Normal(Layer):
    """`n` independent standard normal numbers.

    >>> lower(layers.Normal(1), "numpy").log_prob([[0], [1]]).round(3)
    array([-0.919, -1.419])
    """

    n: int = static()

    def __post_init__(self) -> None:
        check_count("n", self.n)

    @shaped("... n")
    def log_prob(self, x: Tensor) -> Tensor:
        return -0.5 * ops.sum(ops.square(x), -1) - self.n / 2 * math.log(2 * math.pi)

    @shaped()
    def sample(self, count: int) -> Tensor:
        return ops.random.normal((count, self.n))


class Uniform(Layer):
    """`n` independent numbers from -bound to bound. Outside, `log_prob` is -inf.

    >>> np.exp(lower(layers.Uniform(1, bound=2), "numpy").log_prob([[0], [3]]))
    array([0.25, 0.  ])
    """

    n: int = static()
    bound: float = static(default=5.0)

    def __post_init__(self) -> None:
        check_count("n", self.n)
        check_positive("bound", self.bound)

    @shaped("... n")
    def log_prob(self, x: Tensor) -> Tensor:
        # `x * 0` keeps a NaN, and makes the gradient 0 rather than None.
        log_density = x * 0 - math.log(2 * self.bound)
        return ops.sum(ops.where(ops.abs(x) > self.bound, -math.inf, log_density), -1)

    @shaped()
    def sample(self, count: int) -> Tensor:
        return ops.random.uniform((count, self.n), -self.bound, self.bound)


class _Bounded(Layer):
    n: int = static()
    bound: float = static(default=5.0)

    def __post_init__(self) -> None:
        check_count("n", self.n)
        check_positive("bound", self.bound)

    def _rooms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The distances from both ends, each from 0 to 2."""
        x = wide(x)
        return (self.bound + x) / self.bound, (self.bound - x) / self.bound

    def _beta_samples(self, count: int, a: Tensor | float, b: Tensor | float) -> Tensor:
        return ops.astype((2 * ops.random.beta((count, self.n), a, b) - 1) * self.bound, float)


def _log_power(x: Tensor, exponent: Tensor) -> Tensor:
    """`log(x ** exponent)`, and -inf below 0. From 0 down its gradients are 0."""
    at_zero = ops.where(exponent == 0, 0, ops.stop_gradient(exponent) * -math.inf)
    return ops.where(x <= 0, ops.where(x < 0, -math.inf, at_zero), exponent * ops.log(x))


def _log_product(terms: Tensor) -> Tensor:
    """A column of density 0 outweighs one of infinite density, but not a NaN."""
    is_impossible = ops.any(terms == -math.inf, -1, keepdims=True)
    return ops.astype(ops.sum(ops.where(is_impossible & (terms > 0), 0, terms), -1), float)


class Beta(_Bounded):
    """`n` independent beta distributions, stretched from -bound to bound.

    Each learns its concentrations `exp(log_a)` and `exp(log_b)`, and starts uniform.

    >>> latent = layers.Beta(1, bound=1, log_a=[np.log(2)])
    >>> np.exp(lower(latent, "numpy").log_prob([[-1], [0], [1], [2]])).round(3)
    array([0. , 0.5, 1. , 0. ])
    """

    log_a: Trainable = trainable("n", default=init.zeros)
    log_b: Trainable = trainable("n", default=init.zeros)

    def _concentrations(self) -> tuple[Tensor, Tensor]:
        return ops.exp(wide(self.log_a)), ops.exp(wide(self.log_b))

    @shaped("... n")
    def log_prob(self, x: Tensor) -> Tensor:
        (a, b), (left, right) = self._concentrations(), self._rooms(x)
        log_beta = ops.lgamma(a) + ops.lgamma(b) - ops.lgamma(a + b)
        log_area = log_beta + (a + b - 1) * math.log(2) + math.log(self.bound)
        return _log_product(_log_power(left, a - 1) + _log_power(right, b - 1) - log_area)

    @shaped()
    def sample(self, count: int) -> Tensor:
        return self._beta_samples(count, *self._concentrations())


class SymmetricBeta(_Bounded):
    """A `Beta` whose concentrations are equal and fixed. By default it is a bell with hard ends.

    >>> np.exp(lower(layers.SymmetricBeta(1), "numpy").log_prob([[0], [1], [5]])).round(3)
    array([0.403, 0.247, 0.   ])
    """

    concentration: float = static(default=13.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("concentration", self.concentration)

    @shaped("... n")
    def log_prob(self, x: Tensor) -> Tensor:
        a, (left, right) = float(self.concentration), self._rooms(x)
        log_area = math.lgamma(a) - math.lgamma(a + 0.5) + math.log(math.pi**0.5 * self.bound)
        return _log_product(_log_power(left * right, wide(a - 1)) - log_area)

    @shaped()
    def sample(self, count: int) -> Tensor:
        return self._beta_samples(count, self.concentration, self.concentration)


class StudentT(Layer):
    """Student's t distribution in `n` dimensions, which share their heavy tail.

    It learns its degrees of freedom, `exp(log_df)`, which start at 30.

    >>> cauchy = lower(layers.StudentT(1, log_df=0.0), "numpy")
    >>> (np.pi * np.exp(cauchy.log_prob([[0], [1]]))).round(3)
    array([1. , 0.5])
    """

    n: int = static()
    log_df: Trainable = trainable("", default=init.constant(math.log(30)))

    def __post_init__(self) -> None:
        check_count("n", self.n)

    @shaped("... n")
    def log_prob(self, x: Tensor) -> Tensor:
        half, m = ops.exp(wide(self.log_df)) / 2, self.n / 2
        # The usual difference of two lgammas has no digit left once the tails are nearly normal.
        log_peak = (half + m - 0.5) * ops.log1p(m / half) - m * (1 + math.log(math.tau))
        log_peak = log_peak + _stirling_error(half + m) - _stirling_error(half)
        distance = ops.sum(ops.square(wide(x)), -1) / 2
        is_lost = distance == math.inf
        log_prob = log_peak - (half + m) * ops.log1p(ops.where(is_lost, 0, distance) / half)
        return ops.astype(ops.where(is_lost, -math.inf, log_prob), float)

    @shaped()
    def sample(self, count: int) -> Tensor:
        half = ops.exp(wide(self.log_df)) / 2
        log_precision = ops.random.gamma((count, 1), half, half, log=True)
        return ops.astype(ops.random.normal((count, self.n)) * ops.exp(-log_precision / 2), float)


def _stirling_error(x: Tensor) -> Tensor:
    """What Stirling's formula lacks of `lgamma(x)`."""
    direct = ops.lgamma(x) - (x - 0.5) * ops.log(x) + x - math.log(math.tau) / 2
    r = ops.square(1 / x)
    series = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / x
    return ops.where(x < 8, direct, series)


class Joint(Layer):
    """Independent distributions side by side, each over its own `n` columns.

    >>> latent = lower(layers.Joint([layers.Uniform(1, bound=0.5), layers.Normal(1)]), "numpy")
    >>> latent.log_prob([[0, 1], [1, 0]]).round(3)
    array([-1.419,   -inf])
    """

    latents: Sequence[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.latents, list | tuple) or not self.latents:
            raise SpecError("field 'latents' lists none. Write Joint([Normal(1), Uniform(2)]).")
        for latent in self.latents:
            check_latent("latents", latent)

    @property
    def n(self) -> int:
        return sum(latent.n for latent in self.latents)

    @shaped("... n")
    def log_prob(self, x: Tensor) -> Tensor:
        ends = itertools.accumulate(latent.n for latent in self.latents)
        pairs = zip(self.latents, ends, strict=True)
        first, *rest = (latent.log_prob(x[..., end - latent.n : end]) for latent, end in pairs)
        return sum(rest, first)

    @shaped()
    def sample(self, count: int) -> Tensor:
        return ops.concat([latent.sample(count) for latent in self.latents], -1)
