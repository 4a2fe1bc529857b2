"""Couplings: a network reads the first columns and the context, and moves the last columns."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from isolayer.layers.activation import Activation, resolve
from isolayer.layers.dense import Dense
from isolayer.layers.flows.chain import Chained
from isolayer.layers.flows.columns import Roll
from isolayer.layers.flows.context import joined, require_context
from isolayer.layers.options import check_count, check_flag, check_positive
from isolayer.layers.sequential import Sequential
from isolayer.spec import (
    Layer,
    SpecError,
    Tensor,
    Trainable,
    child,
    init,
    ops,
    shaped,
    static,
    trainable,
)

_LARGEST_LOG_SCALE = 3
_FARTHEST = 50_000  # that a spline's network reads, lest a fill value overflow it; fits float16


class Conditioned(Layer):
    """The fields of whatever has networks that read columns and a context."""

    n: int = static()
    n_context: int = static(default=0)
    hidden: Sequence[int] = static(default=(64, 64))
    activation: Activation = static(default="silu")

    def __post_init__(self) -> None:
        check_count("n", self.n)
        check_count("n_context", self.n_context, least=0)
        if not isinstance(self.hidden, list | tuple):
            raise SpecError(f"field 'hidden' is {self.hidden!r}. List each width, as in (64, 64).")
        for width in self.hidden:
            check_count("hidden", width)
        resolve(self.activation)


def affine(x: Tensor, shift: Tensor, stretch: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """The result and each entry's log-slope, which is bounded so that nothing overflows."""
    log_scale = _LARGEST_LOG_SCALE * ops.tanh(stretch / _LARGEST_LOG_SCALE)
    if inverse:
        return (x - shift) * ops.exp(-log_scale), -log_scale
    return x * ops.exp(log_scale) + shift, log_scale


class Constants(Layer):
    """Stands for a network that has nothing to read."""

    n: int = static()
    values: Trainable = trainable("n", default=init.zeros)

    @shaped("... 0")
    def forward(self, x: Tensor) -> Tensor:
        return ops.broadcast_to(self.values, (*x.shape[:-1], self.n))


class _Coupling(Conditioned):
    """A subclass has `_parameters_each` and `_moved`. It starts as the identity."""

    n_moved: int | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_moved is not None:
            check_count("n_moved", self.n_moved)
            if self.n_moved > self.n:
                raise SpecError(f"field 'n_moved' is {self.n_moved}. Give at most n={self.n}.")

    @property
    def _n_kept(self) -> int:
        return self.n // 2 if self.n_moved is None else self.n - self.n_moved

    @child
    def network(self: Any) -> Layer:
        n_in = self._features_each * self._n_kept + self.n_context
        n_out = (self.n - self._n_kept) * self._parameters_each
        if not n_in:
            return Constants(n_out)
        sizes = [n_in, *self.hidden]
        layers = [Dense(*pair, self.activation, init.he) for pair in itertools.pairwise(sizes)]
        return Sequential([*layers, Dense(sizes[-1], n_out, weight=init.zeros)])

    _features_each = 1

    def _features(self, kept: Tensor) -> Tensor:
        return kept

    @shaped("... n", "... n_context")
    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._coupled(x, context, inverse=False)

    @shaped("... n", "... n_context")
    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._coupled(y, context, inverse=True)

    def _coupled(
        self: Any, x: Tensor, context: Tensor | None, inverse: bool
    ) -> tuple[Tensor, Tensor]:
        require_context(self.n_context, context)
        kept, moved = x[..., : self._n_kept], x[..., self._n_kept :]
        parameters = self.network(joined(self._features(kept), context))
        parameters = ops.reshape(parameters, (*moved.shape, self._parameters_each))
        moved, log_slopes = self._moved(moved, parameters, inverse)
        return ops.concat([kept, moved], -1), ops.sum(log_slopes, -1)


class AffineCoupling(_Coupling):
    """Scales and shifts the last `n_moved` columns: by default half of them, rounded up.

    >>> lower(layers.AffineCoupling(2), "numpy")([1, 2])  # it starts as the identity
    (array([1., 2.]), array(0.))
    """

    _parameters_each = 2

    def _moved(self, x: Tensor, parameters: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        return affine(x, parameters[..., 0], parameters[..., 1], inverse)


class SplineCoupling(_Coupling):
    """Moves the last `n_moved` columns, by default half of them rounded up, along splines.

    With `periodic` every column is an angle from -bound to bound, and the two ends join smoothly.

    >>> y, log_det = lower(layers.SplineCoupling(2), "numpy")([1, 2])
    >>> y.round(3)  # it starts as the identity
    array([1., 2.])
    """

    bins: int = static(default=16)
    bound: float = static(default=5.0)
    periodic: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("bins", self.bins, least=2)
        check_positive("bound", self.bound)
        check_flag("periodic", self.periodic)

    @property
    def _parameters_each(self) -> int:
        n_slopes = self.bins if self.periodic else self.bins - 1
        return 2 * self.bins + n_slopes

    @property
    def _features_each(self) -> int:  # type: ignore[override]
        return 2 if self.periodic else 1

    def _features(self, kept: Tensor) -> Tensor:
        if not self.periodic:
            farthest = max(self.bound, _FARTHEST)
            return ops.clip(kept, -farthest, farthest)
        angles = kept * (math.pi / self.bound)
        return ops.concat([ops.cos(angles), ops.sin(angles)], -1)

    def _moved(self, x: Tensor, parameters: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        widths, heights, slopes = ops.split(parameters, [self.bins, 2 * self.bins], axis=-1)
        return ops.spline(x, widths, heights, slopes, self.bound, inverse)


class RollingSplineCoupling(Chained, Conditioned):
    """`depth` spline couplings, each followed by a roll.

    By default there are enough for each column to be moved at least twice.

    >>> y, log_det = lower(layers.RollingSplineCoupling(3, depth=2), "numpy")(np.ones((5, 3)))
    >>> y.shape, log_det.shape
    ((5, 3), (5,))
    """

    depth: int | None = static(default=None)
    bins: int = static(default=16)
    bound: float = static(default=5.0)
    periodic: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth is not None:
            check_count("depth", self.depth)

    @child
    def bijectors(self) -> list[Layer]:
        shared = self.n, self.n_context, self.hidden, self.activation, None
        spline = self.bins, self.bound, self.periodic
        n_moved = self.n - self.n // 2
        bijectors: list[Layer] = []
        for _ in range(self.depth or (4 if self.n > 1 else 2)):
            bijectors.append(SplineCoupling(*shared, *spline))
            if self.n > 1:
                bijectors.append(Roll(n_moved))  # so that the kept columns are moved next
        return bijectors
