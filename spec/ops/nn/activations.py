"""Activations."""

import math

import numpy as np

from isolayer.spec.ir.values import Array
from isolayer.spec.ops.elementwise.arithmetic import negative
from isolayer.spec.ops.elementwise.transcendental import tanh
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.record import (
    Operand,
    always,
    checked_number,
    elementwise,
    promoted,
    trial,
    unary,
)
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
    """`max(x, 0)`. Its gradient at 0 is 0.

    >>> run(lambda: ops.relu([-1.0, 2.0]))
    array([0., 2.])
    """
    return RELU(x)


RELU6 = elementwise(
    "relu6",
    {"x": "float"},
    lambda x: np.clip(x, 0, 6),
    lambda g, y, x: np.where((x > 0) & (x < 6), g, 0),
    rounding="exact",
    choices=lambda x: (x > 0) & (x < 6),
    torch="nn.functional.relu6(x)",
    jax="jax.nn.relu6(x)",
    tensorflow="tf.where(x >= 6, tf.cast(6, x.dtype), tf.nn.relu(x))",  # XLA loses its NaN
    trials=(trial(lambda x: relu6(6 * x), "... n"),),
)


def relu6(x: Operand) -> Tensor:
    """`min(max(x, 0), 6)`. Its gradient at 0 and at 6 is 0.

    >>> run(lambda: ops.relu6([-1.0, 2.0, 9.0]))
    array([0., 2., 6.])
    """
    return RELU6(x)


@fused(
    trial(lambda x: (hardsigmoid(3 * x), hardswish(3 * x)), "... n"),
    is_finite=True,
)
def _hardsigmoid(x: Tensor) -> Tensor:
    return RELU6(x + 3) / 6


def hardsigmoid(x: Operand) -> Tensor:
    """`relu6(x + 3) / 6`, a line from 0 at -3 to 1 at 3. Its gradient at those two is 0.

    >>> run(lambda: ops.hardsigmoid([-4, 0, 1.5, 4]))
    array([0.  , 0.5 , 0.75, 1.  ])
    """
    return _hardsigmoid(*promoted(x, kind="float"))


def hardswish(x: Operand) -> Tensor:
    """`x * hardsigmoid(x)`, as in MobileNetV3.

    >>> run(lambda: ops.hardswish([0, 1.5, 4]))
    array([0.   , 1.125, 4.   ])
    """
    return hardsigmoid(x) * x


LEAKY_RELU = elementwise(
    "leaky_relu",
    {"x": "float"},
    lambda x, slope: np.where(x > 0, x, slope * x),
    lambda g, y, x, slope: np.where(x > 0, g, slope * g),
    choices=lambda x, slope: x > 0,
    torch="nn.functional.leaky_relu(x, slope)",
    jax="jnp.where(x > 0, x, slope * x)",  # jax.nn.leaky_relu has slope 1 at 0
    tensorflow="tf.where(x > 0, x, slope * x)",  # its own takes the slope as a float32
    trials=(trial(lambda x: (leaky_relu(x), leaky_relu(x, 1.5)), "... n"),),
)


def leaky_relu(x: Operand, slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `slope * x` elsewhere. Its gradient at 0 is `slope`.

    >>> run(lambda: ops.leaky_relu([-1.0, 2.0], 0.1))
    array([-0.1,  2. ])
    """
    return LEAKY_RELU(x, slope=checked_number("ops.leaky_relu: slope", slope))


ELU = elementwise(
    "elu",
    {"x": "float"},
    lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
    lambda g, y, x, alpha: np.where(x > 0, g, g * (y + alpha)),  # rounds as JAX's does
    is_singular=always,
    rounding="absolute",
    choices=lambda x, alpha: x > 0,
    torch="iso.elu(x, alpha)",
    jax="jax.nn.elu(x, alpha)",
    tensorflow="iso.elu(x, alpha)",
    trials=(trial(lambda x: (elu(x), elu(x, 0.5), selu(x)), "... n"),),
)


def elu(x: Operand, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * expm1(x)` elsewhere. Its gradient at 0 is `alpha`.

    >>> run(lambda: ops.elu([-1.0, 2.0])).round(3)
    array([-0.632,  2.   ])
    """
    return ELU(x, alpha=checked_number("ops.elu: alpha", alpha))


def selu(x: Operand) -> Tensor:
    """The scaled exponential linear unit: about `1.0507 * elu(x, 1.6733)`.

    >>> run(lambda: ops.selu([-1.0, 2.0])).round(3)
    array([-1.111, 2.101])
    """
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


sigmoid = unary(
    "sigmoid",
    _sigmoid,
    lambda x, y: y * (1 - y),
    "`1 / (1 + exp(-x))`.",
    example="[0, 1] -> [0.5, 0.731]",
    rounding="absolute",
    jax="jax.nn.sigmoid(x)",
    tensorflow="tf.sigmoid(x)",
)
silu = unary(
    "silu",
    lambda x: x * _sigmoid(x),
    lambda x, y: _sigmoid(x) * (1 + x - y),
    "`x * sigmoid(x)`.",
    example="[-1, 1] -> [-0.269, 0.731]",
    rounding="absolute",
    torch="nn.functional.silu(x)",
    jax="jax.nn.silu(x)",
    tensorflow="x * tf.sigmoid(x)",  # a SavedModel loses the gradient of tf.nn.silu
)
softplus = unary(
    "softplus",
    lambda x: np.logaddexp(0, x),
    lambda x, y: _sigmoid(x),
    "`log(1 + exp(x))`.",
    example="[0, 1] -> [0.693, 1.313]",
    rounding="absolute",
    torch="nn.functional.softplus(x, threshold=40)",  # the default, 20, shows in float64
    jax="jax.nn.softplus(x)",
)


def log_sigmoid(x: Operand) -> Tensor:
    """`log(sigmoid(x))`, without underflow.

    >>> run(lambda: ops.log_sigmoid([-1000.0, 0.0])).round(3).tolist()
    [-1000.0, -0.693]
    """
    return -softplus(negative(x))


def mish(x: Operand) -> Tensor:
    """`x * tanh(softplus(x))`.

    >>> run(lambda: ops.mish([-1.0, 1.0])).round(3)
    array([-0.303, 0.865])
    """
    return tanh(softplus(x)) * x


def _normal_cdf(x: Array) -> Array:
    return np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def _tanh_gate(x: Array) -> Array:
    return _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _gelu_slope(x: Array, approximate: bool) -> Array:
    if not approximate:
        return _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    gate = _tanh_gate(x)
    return gate + x * gate * (1 - gate) * 2 * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)


GELU = elementwise(
    "gelu",
    {"x": "float"},
    lambda x, approximate: x * (_tanh_gate(x) if approximate else _normal_cdf(x)),
    lambda g, y, x, approximate: g * _gelu_slope(x, approximate),
    is_singular=always,
    rounding="absolute",
    torch=lambda x, approximate: (
        'nn.functional.gelu(x, approximate="tanh")' if approximate else "nn.functional.gelu(x)"
    ),
    # The estimate's cube would overflow float16, and make the gradient NaN.
    jax=lambda x, approximate: (
        "iso.widened(jax.nn.gelu, x)" if approximate else "jax.nn.gelu(x, approximate=False)"
    ),
    tensorflow="iso.gelu(x, approximate=approximate)",
    trials=(trial(lambda x: (gelu(x), gelu(x, approximate=True)), "... n"),),
)


def gelu(x: Operand, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function; with `approximate`, its tanh estimate.

    >>> run(lambda: ops.gelu([-1.0, 1.0])).round(3)
    array([-0.159, 0.841])
    """
    return GELU(x, approximate=bool(approximate))
