"""Random numbers. Each call draws new ones, from the source that the model's `random=` names."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes, streams
from isolayer.spec.ir.shapes import Dims, TensorType, demand
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.concatenation import unstack
from isolayer.spec.ops.elementwise import transcendental
from isolayer.spec.ops.elementwise.arithmetic import astype, sqrt
from isolayer.spec.ops.elementwise.logic import isfinite, stop_gradient, where
from isolayer.spec.ops.elementwise.piecewise import maximum
from isolayer.spec.ops.elementwise.transcendental import cos, exp, log1p, logaddexp
from isolayer.spec.ops.manipulation import broadcast_to, new_shape
from isolayer.spec.ops.record import (
    Op,
    Operand,
    Shape,
    as_tensor,
    checked_number,
    checked_size,
    converted,
    errors_of,
    everywhere,
    promoted,
    trial,
    widened,
)
from isolayer.spec.ops.sorting import argmax
from isolayer.spec.ops.special import LEAST_CONCENTRATION, log_gamma_quantile
from isolayer.spec.ops.statistical import max as largest
from isolayer.spec.tensor import Tensor

__all__ = ["bernoulli", "beta", "categorical", "gamma", "integers", "normal", "uniform"]

_TRIALS = (
    trial(
        lambda x: (
            x * uniform(x.shape, -1, 2),
            uniform(x.shape),
            normal(x.shape, x, 0.5),
            bernoulli(x.shape, 0.3),
            integers((2, 3), -1, x.shape[-1] + 1),
            dropout(x, 0.25),
        ),
        "... n",
    ),
)

_CONCENTRATED = trial(
    lambda x: (
        gamma(x.shape, x * x + 0.25, 2),
        beta(x.shape, 1.5, x * x + 0.5),
        categorical(x.shape[:-1], x),
    ),
    "... 3",
)

# Always float32, so that a 16-bit model draws the same masks.
UNIFORM = Op(
    "random.uniform",
    {},
    lambda shape: TensorType(shape, "float32"),
    lambda shape, uniform: uniform(shape),
    (),
    everywhere("iso.uniform(LAYER, shape)"),
    rounding="exact",
    draws=True,
    trials=(*_TRIALS, _CONCENTRATED),
)

# In the model's float, and kept below 1: bfloat16 would round one draw in 512 up to it.
UNIT = Op(
    "random.unit",
    {},
    lambda shape: TensorType(shape, dtypes.FLOAT),
    lambda shape, uniform: uniform(shape),
    (),
    everywhere("iso.unit(LAYER, shape, DTYPE)"),
    draws=True,
    trials=_TRIALS,
)

BITS = Op(
    "random.bits",
    {},
    lambda shape: TensorType(shape, dtypes.INT),
    lambda shape, uniform: uniform(shape) * 2**24,
    (),
    {
        "torch": "(iso.uniform(LAYER, shape) * 2**24).long()",
        "jax": "(iso.uniform(LAYER, shape) * 2**24).astype(int)",
        "tensorflow": "tf.cast(iso.uniform(LAYER, shape) * 2**24, tf.int64)",
    },
    draws=True,
    trials=_TRIALS,
)


def _box_muller(shape: tuple[int, ...], uniform: Callable[[tuple[int, ...]], Array]) -> Array:
    radius, angle = uniform((2, *shape))
    return np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * np.pi * angle)


NORMAL = Op(
    "random.normal",
    {},
    lambda shape: TensorType(shape, dtypes.FLOAT),
    _box_muller,
    (),
    everywhere("iso.normal(LAYER, shape, DTYPE)"),
    rounding="absolute",
    draws=True,
    trials=_TRIALS,
)


def _equals(value: object, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def _scaled_and_shifted(draws: Tensor, offset: Operand, factor: Operand) -> Tensor:
    y = draws if _equals(factor, 1) else draws * factor
    return broadcast_to(y if _equals(offset, 0) else y + offset, draws.shape)


def uniform(shape: Shape, low: Tensor | float = 0.0, high: Tensor | float = 1.0) -> Tensor:
    """Uniform random floats from `low` up to `high`, in 2**24 steps.

    With the default bounds they stay below 1 in any dtype. With others, rounding may reach `high`.

    >>> x = run(lambda: ops.random.uniform(10_000, low=2, high=4))
    >>> x.shape, round(float(x.mean()), 1)
    ((10000,), 3.0)
    """
    with errors_of("random.uniform"):
        shape = new_shape(shape)
        if _equals(low, 0) and _equals(high, 1):
            return UNIT(shape=shape)
        return astype(_scaled_and_shifted(UNIFORM(shape=shape), low, high - low), float)


def normal(shape: Shape, mean: Operand = 0.0, std: Operand = 1.0) -> Tensor:
    """Normal random floats. They are `mean + std * noise`, so gradients reach both.

    >>> x = run(lambda: ops.random.normal(10_000, mean=5, std=0.5))
    >>> print(f"{x.mean():.1f} {x.std():.1f}")
    5.0 0.5
    """
    with errors_of("random.normal"):
        return _scaled_and_shifted(NORMAL(shape=new_shape(shape)), mean, std)


def bernoulli(shape: Shape, p: Operand = 0.5) -> Tensor:
    """Random bools that are true with probability `p`.

    >>> run(lambda: ops.random.bernoulli(10_000, p=0.2)).mean().round(1).item()
    0.2
    """
    with errors_of("random.bernoulli"):
        draws = UNIFORM(shape=new_shape(shape))
        p = _checked_probability("p", p) if isinstance(p, int | float | np.number) else as_tensor(p)
        return broadcast_to(draws < p, draws.shape)


def integers(shape: Shape, low: Extent, high: Extent) -> Tensor:
    """Random ints from `low` up to but excluding `high`, like `torch.randint`.

    Both may be run-time sizes, and they may be at most 2**19 apart.

    >>> np.unique(run(lambda: ops.random.integers(100, 2, 5)))
    array([2, 3, 4])
    """
    with errors_of("random.integers"):
        count = checked_size("high", high) - checked_size("low", low)
        demand(count >= 1, "there is no integer to draw. Make high greater than low.")
        demand(count <= 2**19, "there are over 2**19 integers to draw from. Combine two draws.")
        bits = BITS(shape=new_shape(shape))
        # floor(bits * count / 2**24), in two halves that JAX's 32 bits can hold.
        drawn = ((bits >> 12) * count + (((bits & 4095) * count) >> 12)) >> 12
        return drawn if _equals(low, 0) else drawn + low


_UNIFORMS_PER_GAMMA = 2 + LEAST_CONCENTRATION
# A smaller concentration gives 0 just as this does, but its gradient would overflow float32.
_TINY_CONCENTRATION = 1e-18


def _parameters(**given: Operand) -> tuple[list[Any], str]:
    """Numbers, or wide tensors that are NaN where negative; and the dtype of the draws."""
    parameters: list[Any] = []
    for name, x in given.items():
        if not isinstance(x, int | float | np.number):
            parameters.append(as_tensor(x))
        elif 0 < checked_number(name, x) < math.inf:
            parameters.append(float(x))
        else:
            raise SpecError(f"{name} is {x!r}. Give a number above 0.")
    floats = [x.dtype for x in parameters if isinstance(x, Tensor) and dtypes.is_float(x.dtype)]
    dtype = dtypes.promote(map(str, floats or [dtypes.FLOAT]))
    return [
        x if isinstance(x, float) else where(x < 0, math.nan, converted(x, _wide(dtype)))
        for x in parameters
    ], dtype


def _wide(dtype: str) -> str:
    return dtypes.promote([dtype, "float32"])


def _uniforms(count: int, shape: Dims, dtype: str) -> list[Tensor]:
    """So many tensors, from one step of the stream."""
    return [*unstack(astype(UNIFORM(shape=(count, *shape)), _wide(dtype)))]


# These leave numbers as numbers, so that a fixed concentration costs no ops.
def _larger(a: Any, b: Any) -> Any:
    return max(a, b) if isinstance(a, float) and isinstance(b, float) else maximum(a, b)


def _log(x: Any) -> Any:
    return math.log(x) if isinstance(x, float) else transcendental.log(x)


def _gamma_factors(a: Any, uniforms: list[Tensor]) -> tuple[Any, Tensor]:
    """A draw from Gamma(a) as `size * exp(exponent)`, which keeps its digits for any `a`.

    Gamma(a) is Gamma(a + 1) * U**(1 / a). Some such steps lead to a concentration whose quantiles
    are a polynomial of a normal number. Nothing is rejected, so the draw is smooth in `a`: its
    derivatives are reparameterised gradients, and rounding cannot make backends part ways.
    """
    radius, angle, *steps = uniforms
    size = a + LEAST_CONCENTRATION
    exponent = log_gamma_quantile(size, sqrt(-2 * log1p(-radius)) * cos(math.tau * angle))
    for step, u in enumerate(steps):
        # From the middle of its interval, or a u of 0 would hide however small `a` is.
        exponent = exponent + (log1p(-u) - streams.UNIT / 2) / (a + step if step else a)
    return size, exponent


def gamma(
    shape: Shape, concentration: Operand, rate: Operand = 1.0, *, log: bool = False
) -> Tensor:
    """Gamma-distributed floats, of mean `concentration / rate`. Gradients reach both.

    With a concentration far below 1, many round to 0. `log=True` gives their logarithms instead.

    >>> x = run(lambda: ops.random.gamma(100_000, concentration=8, rate=2))
    >>> print(f"{x.mean():.1f} {x.var():.1f}")
    4.0 2.0
    """
    with errors_of("random.gamma"):
        shape = new_shape(shape)
        (a, divisor), dtype = _parameters(concentration=concentration, rate=rate)
        uniforms = _uniforms(_UNIFORMS_PER_GAMMA, shape, dtype)
        size, exponent = _gamma_factors(a if log else _larger(a, _TINY_CONCENTRATION), uniforms)
        y = _log(size) - _log(divisor) + exponent if log else size / divisor * exp(exponent)
        return broadcast_to(astype(y, dtype), shape)


def beta(shape: Shape, a: Operand, b: Operand) -> Tensor:
    """Beta-distributed floats from 0 to 1, of mean `a / (a + b)`. Gradients reach both.

    >>> x = run(lambda: ops.random.beta(100_000, 1, 3))
    >>> print(f"{x.mean():.2f} {x.var():.2f}")
    0.25 0.04
    """
    with errors_of("random.beta"):
        shape, count = new_shape(shape), _UNIFORMS_PER_GAMMA
        (a, b), dtype = _parameters(a=a, b=b)
        uniforms = _uniforms(2 * count, shape, dtype)
        # When both are tiny, a draw is 0 or 1, and only their ratio matters.
        scale = _larger(_TINY_CONCENTRATION**0.5 / _larger(a, b), 1.0)
        scale = scale if isinstance(scale, float) else stop_gradient(scale)
        a, b = (_larger(each * scale, _TINY_CONCENTRATION) for each in (a, b))
        size_a, exponent_a = _gamma_factors(a, uniforms[:count])
        size_b, exponent_b = _gamma_factors(b, uniforms[count:])
        log_odds = _log(size_a / size_b) + (exponent_a - exponent_b)
        return broadcast_to(astype(exp(-logaddexp(0, -log_odds)), dtype), shape)


def categorical(shape: Shape, logits: Operand) -> Tensor:
    """Random classes, with the probabilities `softmax(logits)` along the last axis.

    The other axes broadcast to `shape`. A logit of -inf is never drawn. A row that has a NaN or
    +inf, or only -inf, gives the number of classes, which as an index is out of range.

    >>> classes = run(lambda: ops.random.categorical(10_000, [0, -np.inf, np.log(4)]))
    >>> (np.bincount(classes) / 10_000).round(1)
    array([0.2, 0. , 0.8])
    """
    with errors_of("random.categorical"):
        shape, [logits] = new_shape(shape), promoted(logits, kind="float")
        demand(logits.ndim >= 1, "logits is one number. Give it a last axis of classes.")
        logits, classes = widened(logits), logits.shape[-1]
        demand(classes >= 1, "there is no class to draw. Give logits a longer last axis.")
        peak = largest(logits, -1, keepdims=True)
        coarse, fine = _uniforms(2, (*shape, classes), str(logits.dtype))
        # The class whose exponential wait ends first. With 24 bits alone, no wait would be short
        # enough for the rare classes of a large vocabulary.
        waits = (fine + streams.UNIT) * streams.UNIT - log1p(-coarse)
        scores = broadcast_to(logits - peak, waits.shape) - _log(waits)
        return where(isfinite(peak[..., 0]), argmax(scores, -1), classes)


def _checked_probability(name: str, rate: Any) -> float:
    if not 0 <= checked_number(name, rate) <= 1:
        raise SpecError(f"{name} is {rate!r}. Give a number from 0 to 1.")
    return streams.on_grid(rate)


def _dropped(x: Array, rate: float, uniform: Callable[[tuple[int, ...]], Array]) -> Array:
    return x * (uniform(x.shape) >= streams.on_grid(rate)) / (1 - rate)


DROPOUT = Op(
    "dropout",
    {"x": "float"},
    lambda x, rate: x,
    _dropped,
    (lambda g, y, x, rate, uniform: _dropped(g, rate, uniform),),
    everywhere("iso.dropout(LAYER, x, rate)"),
    draws=True,
    trials=_TRIALS,
)


def dropout(x: Operand, rate: float) -> Tensor:
    """Sets each entry to 0 with probability `rate`, and divides the others by `1 - rate`.

    It does so in either mode: call it under `if self.training`, as the layer `Dropout` does.

    >>> np.unique(run(lambda: ops.dropout(np.ones(100), 0.2)))
    array([0.  , 1.25])
    """
    with errors_of("dropout"):
        [x] = promoted(x, kind="float")
        _checked_probability("rate", rate)
        if rate in (0, 1):
            return x * 0 if rate else x
        return DROPOUT(x, rate=float(rate))
