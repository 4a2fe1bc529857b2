"""Bijectors that change each column by itself, and learn nothing."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from isolayer.layers.flows.columns import check_columns, with_no_log_det
from isolayer.layers.options import check_positive
from isolayer.spec import Buffer, Layer, SpecError, Tensor, buffer, init, ops, shaped, static


def _for_each_row(x: Tensor, log_det: Tensor | float) -> Tensor:
    return ops.full(x.shape[:-1], log_det, float)


def _given(field: object) -> NDArray[np.float64]:
    """A field's declared numbers, or none for an initialiser or what is refused later."""
    try:
        return np.asarray(field, float)
    except (TypeError, ValueError, RuntimeError):
        return np.empty(0)


class Scale(Layer):
    """`x * factor`.

    Like every bijector, it returns the result and the log-determinant of its Jacobian.

    >>> y, log_det = lower(layers.Scale(2), "numpy")([1, 2])
    >>> y, log_det.round(3).item()
    (array([2., 4.]), 1.386)
    """

    factor: float = static()

    def __post_init__(self) -> None:
        if not isinstance(self.factor, Real) or not 0 < abs(self.factor) < math.inf:
            raise SpecError(f"field 'factor' is {self.factor!r}. Give a number other than 0.")

    @shaped("... n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x * self.factor, _for_each_row(x, x.shape[-1] * math.log(abs(self.factor)))

    @shaped("... n")
    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y / self.factor, _for_each_row(y, y.shape[-1] * -math.log(abs(self.factor)))


class StandardScaler(Layer):
    """`(x - mean) / std`. Both are buffers: saved with the model, and never trained.

    >>> lower(layers.StandardScaler(2, mean=[170, 70], std=[10, 15]), "numpy")([180, 40])[0]
    array([ 1., -2.])
    """

    n: int = static()
    mean: Buffer = buffer("n", default=init.zeros)
    std: Buffer = buffer("n", default=init.ones)

    def __post_init__(self) -> None:
        if not np.all(_given(self.std) > 0):
            raise SpecError("field 'std' is not above 0 everywhere. Drop any constant column.")

    @shaped("... n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (x - self.mean) / self.std, _for_each_row(x, -ops.sum(ops.log(self.std)))

    @shaped("... n")
    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y * self.std + self.mean, _for_each_row(y, ops.sum(ops.log(self.std)))


class ShiftBounds(Layer):
    """Takes each column from [low, high] to [-bound, bound].

    >>> lower(layers.ShiftBounds(1, low=[0], high=[100]), "numpy")([[0], [70]])[0].round(3)
    array([[-5.], [ 2.]])
    """

    n: int = static()
    low: Buffer = buffer("n")
    high: Buffer = buffer("n")
    bound: float = static(default=5.0)

    def __post_init__(self) -> None:
        check_positive("bound", self.bound)
        low, high = _given(self.low), _given(self.high)
        if low.shape == high.shape and not np.all((low < high) & np.isfinite(high - low)):
            raise SpecError(
                "field 'low' is not below 'high' everywhere, or they are not finite. "
                "Drop any constant column."
            )

    def _stretch(self) -> tuple[Tensor, Tensor]:
        factor = 2 * self.bound / (self.high - self.low)
        return factor, ops.sum(ops.log(ops.abs(factor)))

    @shaped("... n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        factor, log_det = self._stretch()
        # From the nearer end, so that rounding takes nothing out of a Uniform's support.
        rise, room = (x - self.low) * factor, (self.high - x) * factor
        y = ops.where(rise < room, rise - self.bound, self.bound - room)
        return y, _for_each_row(x, log_det)

    @shaped("... n")
    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        factor, log_det = self._stretch()
        return (y + self.bound) / factor + self.low, _for_each_row(y, -log_det)


class _OnColumns(Layer):
    n: int = static()
    columns: Sequence[int] = static()

    def __post_init__(self) -> None:
        check_columns("columns", self.columns, self.n)

    @property
    def chosen(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.n), self.columns)


class InverseSoftplus(_OnColumns):
    """Takes positive `columns` to any number, so that a flow's samples of them are positive.

    A row with an entry that is not positive has the log-determinant -inf, and so the density 0.

    >>> lower(layers.InverseSoftplus(2, columns=[1]), "numpy").inverse([-1, -1])[0].round(3)
    array([-1.   ,  0.313])
    """

    sharpness: float = static(default=1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("sharpness", self.sharpness)

    @shaped("... n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        is_outside = self.chosen & (x <= 0)
        is_inside = self.chosen & ~is_outside
        scaled = ops.where(is_inside, x * self.sharpness, 1)
        shortfall = ops.where(is_inside, ops.log(-ops.expm1(-scaled)), 0)
        log_slopes = ops.where(is_outside, -math.inf, -shortfall)
        return x + shortfall / self.sharpness, ops.sum(log_slopes, -1)

    @shaped("... n")
    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        scaled = y * self.sharpness
        x = ops.where(self.chosen, ops.softplus(scaled) / self.sharpness, y)
        return x, ops.sum(ops.where(self.chosen, ops.log_sigmoid(scaled), 0), -1)


class Dequantizer(_OnColumns):
    """Adds noise from 0 to 1 to `columns` of whole numbers, in either mode; `inverse` rounds down.

    The noise is uniform, or beta-distributed with another `concentration`: 13 gives a bell.

    >>> lower(layers.Dequantizer(2, columns=[1]), "numpy").inverse([1.5, 2.5])[0]
    array([1.5, 2. ])
    """

    _: KW_ONLY
    concentration: float = static(default=1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("concentration", self.concentration)

    @shaped("... n")
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        a = self.concentration
        noisy = x + (ops.random.uniform(x.shape) if a == 1 else ops.random.beta(x.shape, a, a))
        # Beside a large number, noise near 1 rounds up to the next.
        return with_no_log_det(ops.where(self.chosen & (noisy < x + 1), noisy, x))

    @shaped("... n")
    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return with_no_log_det(ops.where(self.chosen, ops.floor(y), y))
