"""Activations, and the pieces of a classifier's loss."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from isolayer.spec import dtypes
from isolayer.spec.ops.logic import where
from isolayer.spec.ops.record import (
    Op,
    Operand,
    always,
    as_tensor,
    checked_size,
    elementwise,
    trial,
)
from isolayer.spec.shapes import TensorType, demand, expose_axes
from isolayer.spec.tensor import Tensor

RELU = elementwise(
    "relu",
    {"x": "number"},
    lambda x: np.maximum(x, 0),
    lambda g, y, x: np.where(x > 0, g, 0),
    rounding="exact",
    choices=lambda x: x > 0,
    torch="torch.relu(x)",
    jax="jax.nn.relu(x)",
    tensorflow="tf.nn.relu(x)",
)


def relu(x: Operand) -> Tensor:
    """`max(x, 0)`. Its gradient at 0 is 0."""
    return RELU(x)


TANH = elementwise(
    "tanh",
    {"x": "float"},
    np.tanh,
    lambda g, y, x: g * (1 - y * y),
    steep=always,
    torch="torch.tanh(x)",
    jax="jnp.tanh(x)",
    tensorflow="tf.tanh(x)",
)


def tanh(x: Operand) -> Tensor:
    return TANH(x)


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


SIGMOID = elementwise(
    "sigmoid",
    {"x": "float"},
    _sigmoid,
    lambda g, y, x: g * y * (1 - y),
    steep=always,
    rounding="absolute",
    torch="torch.sigmoid(x)",
    jax="jax.nn.sigmoid(x)",
    tensorflow="tf.sigmoid(x)",
)


def sigmoid(x: Operand) -> Tensor:
    return SIGMOID(x)


def _normal_cdf(x: Any) -> Any:
    return np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def _tanh_gate(x: Any) -> Any:
    return _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _gelu_slope(x: Any, approximate: bool) -> Any:
    if not approximate:
        return _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    gate = _tanh_gate(x)
    return gate + x * gate * (1 - gate) * 2 * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)


GELU = elementwise(
    "gelu",
    {"x": "float"},
    lambda x, approximate: x * (_tanh_gate(x) if approximate else _normal_cdf(x)),
    lambda g, y, x, approximate: g * _gelu_slope(x, approximate),
    steep=always,
    rounding="absolute",
    torch=lambda x, approximate: (
        'nn.functional.gelu(x, approximate="tanh")' if approximate else "nn.functional.gelu(x)"
    ),
    jax=lambda x, approximate: f"jax.nn.gelu(x, approximate={approximate})",
    tensorflow="tf.nn.gelu(x, approximate=approximate)",
    trials=(trial(lambda x: (gelu(x), gelu(x, approximate=True)), "... n"),),
)


def gelu(x: Operand, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function; with `approximate`, its tanh estimate."""
    return GELU(x, approximate=bool(approximate))


def _log_softmax(x: Any, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _along_axis(x: TensorType, axis: int) -> TensorType:
    expose_axes(x.shape, [axis])
    return x


def _normalizer(name: str, numpy: Callable[..., Any], pullback: Callable[..., Any]) -> Op:
    op: Op = Op(
        name,
        {"x": "float"},
        _along_axis,
        numpy,
        (pullback,),
        {
            "torch": f"torch.{name}(x, dim=axis)",
            "jax": f"jax.nn.{name}(x, axis=axis)",
            "tensorflow": f"tf.nn.{name}(x, axis=axis)",
        },
        rounding="absolute",
        trials=(trial(lambda x: (op(x, axis=-1), op(x, axis=0)), "m ... n"),),
    )
    return op


SOFTMAX = _normalizer(
    "softmax",
    lambda x, axis: np.exp(_log_softmax(x, axis)),
    lambda g, y, x, axis: y * (g - (g * y).sum(axis, keepdims=True)),
)


def softmax(x: Operand, axis: int = -1) -> Tensor:
    return SOFTMAX(x, axis=axis)


LOG_SOFTMAX = _normalizer(
    "log_softmax",
    _log_softmax,
    lambda g, y, x, axis: g - np.exp(y) * g.sum(axis, keepdims=True),
)


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    return LOG_SOFTMAX(x, axis=axis)


ONE_HOT = Op(
    "one_hot",
    {"indices": "int", "n": "size"},
    rule=lambda indices, n: TensorType((*indices.shape, n), dtypes.FLOAT),
    numpy=lambda indices, n: indices[..., None] == np.arange(n),
    pullbacks=(None, None),
    spellings={
        # nn.functional.one_hot raises for an index that is out of range.
        "torch": "(indices[..., None] == torch.arange(n, device=indices.device)).to(DTYPE)",
        "jax": "jax.nn.one_hot(indices, n, dtype=DTYPE)",
        "tensorflow": lambda indices, n: (
            "tf.one_hot(indices, n, dtype=DTYPE)"
            if isinstance(n, int)
            else "tf.one_hot(indices, tf.cast(n, tf.int32), dtype=DTYPE)"
        ),
    },
    rounding="exact",
    trials=(trial(lambda i, x: one_hot(i, x.shape[-1]) * x, "int[...]", "... n"),),
)


def one_hot(indices: Operand, n: Any) -> Tensor:
    """Floats with a new last axis of size `n`, which are 1 at each index.

    A negative index counts from the end, and one that is out of range gives only zeros.
    """
    indices, n = as_tensor(indices), checked_size("ops.one_hot: n", n)
    demand(n >= 0, "ops.one_hot: n is negative. Give the number of classes.")
    if indices.dtype == dtypes.INT:
        indices = where(indices < 0, indices + n, indices)
    return ONE_HOT(indices, n)
