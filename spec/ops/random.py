"""Random numbers. Each call draws new ones, from the source that the model's `random=` names."""

from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes, streams
from isolayer.spec.ir.shapes import TensorType, demand
from isolayer.spec.ops.elementwise.arithmetic import astype
from isolayer.spec.ops.manipulation import broadcast_to, new_shape
from isolayer.spec.ops.record import (
    Op,
    Operand,
    as_tensor,
    checked_number,
    checked_size,
    everywhere,
    named,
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


def _box_muller(shape: Any, uniform: Any) -> Any:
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


def _is(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def _placed(draws: Tensor, offset: Any, factor: Any) -> Tensor:
    y = draws if _is(factor, 1) else draws * factor
    return broadcast_to(y if _is(offset, 0) else y + offset, draws.shape)


def uniform(shape: Any, low: Any = 0.0, high: Any = 1.0) -> Tensor:
    """Floats from `low` up to `high`, in 2**24 steps.

    With the default bounds they stay below 1 in any dtype. With others, rounding may reach `high`.
    """
    with named("random.uniform"):
        shape = new_shape(shape)
        if _is(low, 0) and _is(high, 1):
            return UNIT(shape=shape)
        return astype(_placed(UNIFORM(shape=shape), low, high - low), float)


def normal(shape: Any, mean: Operand = 0.0, std: Operand = 1.0) -> Tensor:
    """`mean + std * noise`, so gradients reach both."""
    with named("random.normal"):
        return _placed(NORMAL(shape=new_shape(shape)), mean, std)


def bernoulli(shape: Any, p: Operand = 0.5) -> Tensor:
    """Bools that are true with probability `p`."""
    with named("random.bernoulli"):
        draws = UNIFORM(shape=new_shape(shape))
        is_number = isinstance(p, int | float | np.number)
        return broadcast_to(draws < (_rate("p", p) if is_number else as_tensor(p)), draws.shape)


def integers(shape: Any, low: Any, high: Any) -> Tensor:
    """Ints from `low` up to, and without, `high`. Both may be sizes."""
    with named("random.integers"):
        count = checked_size("high", high) - checked_size("low", low)
        demand(count >= 1, "there is no integer to draw. Make high greater than low.")
        demand(count <= 2**19, "there are over 2**19 integers to draw from. Combine two draws.")
        bits = BITS(shape=new_shape(shape))
        # floor(bits * count / 2**24), in two halves that JAX's 32 bits can hold.
        drawn = ((bits >> 12) * count + (((bits & 4095) * count) >> 12)) >> 12
        return drawn if _is(low, 0) else drawn + low


def _rate(name: str, rate: Any) -> float:
    if not 0 <= checked_number(name, rate) <= 1:
        raise SpecError(f"{name} is {rate!r}. Give a number from 0 to 1.")
    return streams.on_grid(rate)


def _dropped(x: Any, rate: float, uniform: Any) -> Any:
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
    """
    with named("dropout"):
        [x] = promoted(x, kind="float")
        _rate("rate", rate)
        if rate in (0, 1):
            return x * 0 if rate else x
        return DROPOUT(x, rate=float(rate))
