"""Random numbers. Each call draws new ones, from the source that the model's `random=` names."""

from collections.abc import Callable
from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes, streams
from isolayer.spec.ir.shapes import TensorType, demand
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.elementwise.arithmetic import astype
from isolayer.spec.ops.manipulation import broadcast_to, new_shape
from isolayer.spec.ops.record import (
    Op,
    Operand,
    Shape,
    as_tensor,
    checked_number,
    checked_size,
    errors_of,
    everywhere,
    promoted,
    trial,
)
from isolayer.spec.tensor import Tensor

__all__ = ["bernoulli", "integers", "normal", "uniform"]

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
    trials=_TRIALS,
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
