"""A flow's density for rows that were measured with errors, or only in part."""

import math
from collections.abc import Callable
from typing import Any

from isolayer.layers.flows.context import joined, require_context
from isolayer.layers.flows.densities import check_flow, normalized, require_column_and_grid
from isolayer.layers.flows.precision import wide
from isolayer.layers.options import check_count
from isolayer.spec import Layer, Tensor, ops, shaped, static

_LEVELS = 2**19  # of a uniform number that noise is made from
_LATTICE = 2**15  # whose square JAX's ints hold


class ObservedFlow(Layer):
    """`flow`, for rows that have errors or missing values. It averages over `samples` versions.

    `errors` has a standard deviation for each column of `x`, and then of the context. `bounds` has
    a low and a high end for each, between which a NaN is integrated out. The flow gets about
    `batch_size` rows at a time.

    >>> flow = layers.Flow(layers.Reverse(), layers.Normal(2))
    >>> model = lower(layers.ObservedFlow(flow), "numpy")
    >>> model.log_prob([0, np.nan], bounds=[[-6, 6]] * 2).round(3).item()  # of Normal(1)
    -0.919
    """

    flow: Layer
    batch_size: int = static(default=8192)

    def __post_init__(self) -> None:
        check_flow("flow", self.flow)
        check_count("batch_size", self.batch_size)

    @property
    def n(self: Any) -> int:
        return self.flow.n

    @property
    def n_context(self: Any) -> int:
        return self.flow.n_context

    @property
    def n_columns(self) -> int:
        return self.n + self.n_context

    def perturbed(self, values: Tensor, errors: Tensor, noise: Tensor) -> Tensor:
        """The error model, which a subclass may replace. `noise` is standard normal."""
        return values + errors * noise

    @shaped("... n", "... n_context", "... n_columns", "... n_columns 2")
    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        errors: Tensor | None = None,
        bounds: Tensor | None = None,
        samples: int = 100,
    ) -> Tensor:
        """The same as `log_prob`."""
        return self.log_prob(x, context, errors, bounds, samples)

    @shaped("... n", "... n_context", "... n_columns", "... n_columns 2")
    def log_prob(
        self,
        x: Tensor,
        context: Tensor | None = None,
        errors: Tensor | None = None,
        bounds: Tensor | None = None,
        samples: int = 100,
    ) -> Tensor:
        """The log-density of each row's present columns, convolved with its errors."""
        require_context(self.n_context, context)
        rows = _Rows(self, joined(x, context), errors, bounds, samples)

        def at(indices: Tensor) -> Tensor:
            return self._mean_density(rows.versions(indices))

        log_prob = self._in_batches(at, rows.count, rows.samples)
        return ops.reshape(ops.astype(log_prob + rows.log_volume, float), x.shape[:-1])

    @shaped("... n", "points", "... n_context", "... n_columns", "... n_columns 2")
    def posterior(
        self,
        x: Tensor,
        column: int,
        grid: Tensor,
        context: Tensor | None = None,
        errors: Tensor | None = None,
        bounds: Tensor | None = None,
        samples: int = 100,
    ) -> Tensor:
        """As a flow's `posterior`. The value, error and bounds of `column` itself are ignored."""
        require_context(self.n_context, context)
        require_column_and_grid(self.n, column, grid)
        is_column, points = ops.arange(self.n_columns) == column, grid.shape[0]
        values = ops.where(is_column, 1, joined(x, context))
        errors = None if errors is None else ops.where(is_column, 0, errors)
        rows = _Rows(self, values, errors, bounds, samples)

        def at(indices: Tensor) -> Tensor:
            point = ops.take(grid, indices % points, axis=0)[:, None]
            return self._mean_density(ops.where(is_column, point, rows.versions(indices // points)))

        log_prob = self._in_batches(at, rows.count * points, rows.samples)
        return normalized(ops.reshape(log_prob, (*x.shape[:-1], points)), grid)

    def _mean_density(self: Any, versions: Tensor) -> Tensor:
        """Its logarithm, over the first axis."""
        parts = ops.split(versions, [self.n], -1) if self.n_context else [versions]
        log_count = ops.log(wide(versions.shape[0]))
        return ops.astype(ops.logsumexp(wide(self.flow.log_prob(*parts)), 0) - log_count, float)

    def _in_batches(self, at: Callable[[Tensor], Tensor], count: int, samples: int) -> Tensor:
        """`at(arange(count))`, in equal batches of which the last repeats its end."""
        ops.require(count < 2**30, "the result would have 2**30 entries or more. Pass fewer rows.")
        batches = count // ((self.batch_size + samples - 1) // samples) + 1
        size = (count + batches - 1) // batches

        def step(nothing: None, batch: Tensor) -> tuple[None, Tensor]:
            return None, at(ops.minimum(batch * size + ops.arange(size), count - 1))

        found = ops.scan(step, None, ops.arange(batches))[1]
        return ops.reshape(found, (batches * size,))[:count]


class _Rows:
    """Makes the versions of any rows on demand, so that they are never all in memory."""

    def __init__(
        self,
        layer: ObservedFlow,
        values: Tensor,
        errors: Tensor | None,
        bounds: Tensor | None,
        samples: int,
    ) -> None:
        ops.require(samples >= 1, "samples is 0. Give 1 or more.")
        self.count, width = math.prod(values.shape[:-1]), layer.n_columns
        self.samples = 1 if errors is None and bounds is None else samples
        self.log_volume: Tensor | float = 0.0
        self._layer, self._values = layer, ops.reshape(values, (self.count, width))
        self._errors = self._is_missing = None
        if bounds is not None:
            self._is_missing = ops.isnan(self._values)
            self._values = ops.where(self._is_missing, 1, self._values)
            low, high = ops.unstack(ops.reshape(bounds, (self.count, width, 2)), axis=-1)
            is_usable = self._is_missing & ops.isfinite(high - low) & (low < high)
            self._low = ops.where(is_usable, low, math.nan)
            self._span = ops.where(is_usable, high - low, 1)
            self._ranks = ops.maximum(ops.cumsum(self._is_missing, -1) - 1, 0)
            self._lattice = _lattice(samples, width)
            # A context has no density of its own, so it is averaged over and not integrated.
            self.log_volume = ops.sum(ops.log(wide(self._span[:, : layer.n])), -1)
        if errors is not None:
            self._errors = ops.reshape(errors, (self.count, width))
            if self._is_missing is not None:
                self._errors = ops.where(self._is_missing, 0, self._errors)
            # A row's sums with the samples' are independent uniform numbers, modulo 1. So are any
            # two sums, and yet a row gets the same ones again at each point of a grid.
            self._of_rows = ops.random.integers((self.count, width, 2), 0, _LEVELS)
            self._of_samples = ops.random.integers((samples, 1, width, 2), 0, _LEVELS)

    def versions(self, rows: Tensor) -> Tensor:
        """[samples, rows, columns]."""

        def of(table: Tensor) -> Tensor:
            return ops.take(table, rows, axis=0)

        values = of(self._values)[None]
        if self._errors is not None:
            levels = (of(self._of_rows) + self._of_samples) & (_LEVELS - 1)
            radius, angle = ops.unstack((wide(levels) + 0.5) / _LEVELS, axis=-1)
            noise = ops.sqrt(-2 * ops.log(radius)) * ops.cos(math.tau * angle)
            values = self._layer.perturbed(values, of(self._errors), ops.astype(noise, float))
        if self._is_missing is not None:
            shares = ops.take(self._lattice, of(self._ranks), axis=1)
            values = ops.where(
                of(self._is_missing), of(self._low) + of(self._span) * shares, values
            )
        return values


def _lattice(count: int, n: int) -> Tensor:
    """[count, n] points that fill the unit cube evenly, as their first few coordinates do too.

    The first has the midpoints of equal cells. Each other goes round in steps of its own irrational
    length: the golden ratio, and then the roots of primes.
    """
    primes = (p for p in range(2, n * n + 2) if p != 5 and all(p % d for d in range(2, p)))
    lengths = [(1 + 5**0.5) / 2, *(next(primes) ** 0.5 for _ in range(n - 2))]
    index = ops.arange(count)
    turns = (index % _LATTICE * (int(x % 1 * _LATTICE) | 1) % _LATTICE for x in lengths[: n - 1])
    shares = [(wide(index) + 0.5) / count, *((wide(x) + 0.5) / _LATTICE for x in turns)]
    return ops.astype(ops.stack(shares, -1), float)
