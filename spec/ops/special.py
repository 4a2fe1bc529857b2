"""The gamma function, and the quantiles of its distribution."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from isolayer.spec.ir.values import Array
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.elementwise.piecewise import floor
from isolayer.spec.ops.record import Operand, always, elementwise, errors_of, promoted, trial
from isolayer.spec.tensor import Tensor


def _polynomial(x: Any, coefficients: Sequence[Any]) -> Any:
    """The constant term comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _digamma(x: Array) -> Array:
    """By reflection to positive numbers, ten steps up, and then the asymptotic series."""
    positive = np.where(x < 0, 1 - x, x)
    far = positive + 10
    series = _polynomial(far**-2.0, (0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760))
    y = np.log(far) - 0.5 / far - series - sum(1 / (positive + step) for step in range(10))
    turn = np.where(x < 0, x - np.rint(x), 0.5)
    return np.where(x < 0, y - np.pi / np.tan(np.pi * turn), y)


LGAMMA = elementwise(
    "lgamma",
    {"x": "float"},
    lambda x: np.vectorize(_lgamma, otypes=[float])(x),
    lambda g, y, x: g * _digamma(x),
    is_singular=always,
    rounding="absolute",
    torch="torch.lgamma(x)",
    jax="iso.widened(jax.lax.lgamma, x)",
    tensorflow="iso.widened(tf.math.lgamma, x)",
    trials=(trial(lambda x: (lgamma(x * x + 0.25), lgamma(x - 0.3)), "... n"),),
)


def lgamma(x: Operand) -> Tensor:
    """`log(abs(gamma(x)))`. At 0 and the negative whole numbers it is inf, with gradient 0.

    >>> run(lambda: ops.lgamma([4, -0.5, 0])).round(3).tolist()
    [1.792, 1.266, inf]
    """
    with errors_of("lgamma"):
        [x] = promoted(x, kind="float")
        is_pole = (x <= 0) & (x == floor(x))
        return where(is_pole, math.inf, LGAMMA(where(is_pole, 1, x)))


LEAST_CONCENTRATION = 4
# Entry [i][j] multiplies (z / sqrt(a))**i / a**j. They are close to those of the Cornish-Fisher
# series, but fitted by least squares to the true quantiles, for a from 4 up and z within 5.8.
_QUANTILE_TERMS = (
    (0.0, -0.3333324, -0.03588065, 0.002180068),
    (1.0, 0.1388889, 0.01540787, -0.003131047),
    (-0.1666569, -0.0365508, -0.001066334),
    (0.02777315, 0.006078562, -0.001453421),
    (-0.003764057, 0.0002546359),
    (0.0002328711, -0.000413167),
    (0.0001005767,),
    (-2.305583e-05,),
)


def log_gamma_quantile(a: Tensor | float, z: Tensor) -> Tensor:
    """`log(x / a)`, where x has the rank in Gamma(a) that z has among standard normal numbers.

    For `a` from `LEAST_CONCENTRATION` up, that rank is right to within 5e-7.
    """
    inverse = 1 / a
    return _polynomial(z * a**-0.5, [_polynomial(inverse, row) for row in _QUANTILE_TERMS])
