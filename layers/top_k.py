"""Sparse activations."""

import math
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal

from isolayer.spec import Layer, SpecError, Tensor, ops, shaped, static


class TopK(Layer):
    """Keeps the k largest entries where they are, and sets the rest to 0.

    Give `k`, or a `fraction` for k = floor(fraction * size). With no `axis` it ranks all of each
    sample, that is, every axis but the first.

    The fraction is read as the decimal that was typed, so 0.29 of 100 is 29. `by="magnitude"` ranks
    by absolute value.

    >>> lower(layers.TopK(k=2), "numpy")([[1, 9, 3, 7]])
    array([[0., 9., 0., 7.]])
    """

    k: int | None = static(default=None)
    fraction: float | None = static(default=None)
    by: Literal["value", "magnitude"] = static(default="value")
    axis: int | None = static(default=None)

    def __post_init__(self) -> None:
        if (self.k is None) == (self.fraction is None):
            given = "neither was" if self.k is None else "both were"
            raise SpecError(f"of the fields 'k' and 'fraction', {given} given. Give exactly one.")
        if self.k is not None and not (_is_a(Integral, self.k) and self.k >= 0):
            raise SpecError(
                f"field 'k' is {self.k!r}. Give a whole number that is not negative, "
                "or use fraction= for a share of the entries."
            )
        if self.fraction is not None and not (
            _is_a(Real, self.fraction) and 0 <= self.fraction <= 1
        ):
            raise SpecError(
                f"field 'fraction' is {self.fraction!r}. Give a number from 0 to 1, "
                "or use k= for a count."
            )
        if self.by not in ("value", "magnitude"):
            raise SpecError(f"""field 'by' is {self.by!r}. Use "value" or "magnitude".""")
        if self.axis is not None and not _is_a(int, self.axis):
            raise SpecError(f"field 'axis' is {self.axis!r}. Give an int, or None for each sample.")

    @shaped("...")
    def forward(self, x: Tensor) -> Tensor:
        if self.axis is not None:
            return ops.keep_top_k(x, self._count(x.shape[self.axis]), self.axis, self.by)
        ops.require(x.ndim >= 2, "x has no batch axis. Add one, or use axis=-1.")
        size = math.prod(x.shape[1:])
        samples = ops.reshape(x, (x.shape[0], size))
        return ops.reshape(ops.keep_top_k(samples, self._count(size), by=self.by), x.shape)

    def _count(self, size: Any) -> Any:
        if self.fraction is None:
            return self.k
        # 0.29 * 100 is 28.999... in floats, so use the decimal that was typed, or 1/3 as a third.
        share = Fraction(str(self.fraction))
        if float(simple := share.limit_denominator(10**6)) == float(share):
            share = simple
        return size * share.numerator // share.denominator


def _is_a(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
