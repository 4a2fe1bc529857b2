"""The bias and the activation in Numba, by formulas that LLVM can vectorise."""

from collections.abc import Callable
from typing import Any

import numpy as np

from isolayer.kernels.machinery.numba_tools import compiled, exp_of_negative, f32, inlined
from isolayer.spec.ir.values import Array

# A fit of erfc(u) * exp(u * u) / t in powers of t = 2 / (2 + u), highest first. It is within 2e-7.
_TAIL = (
    *(0.0161075053, -0.142622706, 0.470954318, -0.721082125, 0.459378434),
    *(-0.116340624, 0.23091663, 0.237675428, 0.282952532, 0.282060599),
)


@inlined
def _relu(z: Any) -> tuple[Any, Any]:
    """The result and its slope, as each of these gives."""
    return f32(0) if z < 0 else z, f32(1) if z > 0 else f32(0)


@inlined
def _gelu(z: Any) -> tuple[Any, Any]:
    bell, t, series = (
        exp_of_negative(-z * z / f32(2)),
        f32(2) / (f32(2) + abs(z) * f32(0.5**0.5)),
        f32(0),
    )
    for coefficient in _TAIL:
        series = series * t + f32(coefficient)
    tail = bell * t * series / f32(2)
    share = tail if z < 0 else f32(1) - tail
    return z * share, share + z * bell * f32((2 * np.pi) ** -0.5)


@inlined
def _sigmoid(z: Any) -> tuple[Any, Any]:
    small = exp_of_negative(-abs(z))
    share = f32(1) / (f32(1) + small)
    return small * share if z < 0 else share, small * share * share


@inlined
def _silu(z: Any) -> tuple[Any, Any]:
    share, slope = _sigmoid(z)
    return z * share, share + z * slope


@inlined
def _tanh(z: Any) -> tuple[Any, Any]:
    small, square = exp_of_negative(f32(-2) * abs(z)), z * z
    share = f32(1) / (f32(1) + small)
    # Near 0, 1 - small would lose every digit.
    series = f32(1 / 3) - square * (
        f32(2 / 15) - square * (f32(17 / 315) - square * f32(62 / 2835))
    )
    far = (small - f32(1) if z < 0 else f32(1) - small) * share
    return z - z * square * series if square < f32(0.06) else far, f32(4) * small * share * share


@inlined
def _apply(function: Callable[[Any], tuple[Any, Any]], y: Array, slope: Array) -> None:
    for at in range(len(y)):
        y[at], slope[at] = function(y[at])


NAMES = (None, "relu", "gelu", "sigmoid", "silu", "tanh")


@compiled
def finish(which: int, bias: Array, y: Array, slope: Array, first: int, stop: int) -> None:
    """In place, for some columns. `which` is a position among the `NAMES`."""
    for row in range(len(y)):
        z, terms, rate = y[row, first:stop], bias[first:stop], slope[row, first:stop]
        for j in range(len(terms)):
            z[j] += terms[j]
        if which == 1:
            _apply(_relu, z, rate)
        elif which == 2:
            _apply(_gelu, z, rate)
        elif which == 3:
            _apply(_sigmoid, z, rate)
        elif which == 4:
            _apply(_silu, z, rate)
        elif which == 5:
            _apply(_tanh, z, rate)


@compiled
def pull_back(upstream: Array, slope: Array, gradient: Array) -> None:
    for at in range(len(gradient)):
        gradient[at] = f32(0) if slope[at] == 0 else upstream[at] * slope[at]
