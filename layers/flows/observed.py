"""A flow's density for rows that were measured with errors, or only in part."""

import math
from collections.abc import Callable
from typing import Any

from isolayer.layers.flows.context import joined, require_context
from isolayer.layers.flows.densities import check_flow, normalized, require_column_and_grid
from isolayer.layers.options import check_count
from isolayer.layers.precision import wide
from isolayer.spec import Layer, Tensor, ops, shaped, static

# Puts versions of rows, [samples, rows, columns], at the grid's points with the given indices.
_Placer = Callable[[Tensor, Tensor], Tensor]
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
        values = joined(x, context)
        log_prob = self._log_densities(values, errors, bounds, samples, 1, lambda rows, _: rows)
        return ops.reshape(log_prob, x.shape[:-1])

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

        def placed(rows: Tensor, at: Tensor) -> Tensor:
            return ops.where(is_column, ops.take(grid, at, axis=0)[:, None], rows)

        log_prob = self._log_densities(values, errors, bounds, samples, points, placed)
        return normalized(ops.reshape(log_prob, (*x.shape[:-1], points)), grid)

    def _log_densities(
        self,
        values: Tensor,
        errors: Tensor | None,
        bounds: Tensor | None,
        samples: int,
        points: int,
        placed: _Placer,
    ) -> Tensor:
        """[rows, points]."""
        ops.require(samples >= 1, "samples is 0. Give 1 or more.")
        count = math.prod(values.shape[:-1])
        ops.require(count * points < 2**30, "the result would be too large. Pass fewer rows.")
        values = ops.reshape(values, (count, self.n_columns))
        if errors is not None:
            errors = ops.reshape(errors, values.shape)
        if bounds is not None:
            bounds = ops.reshape(bounds, (*values.shape, 2))
        if errors is not None:
            return self._averaged(_Rows(self, values, errors, bounds, samples), points, placed)
        plain = self._averaged(_Rows(self, values, None, None, 1), points, placed)
        if bounds is None:
            return plain
        # Only rows with a gap need samples. They go first, so that later batches can be skipped.
        has_gap = ops.any(ops.isnan(values), -1)
        order = ops.argsort(ops.where(has_gap, 0, 1))
        rows = _Rows(self, values[order], None, bounds[order], samples)
        found = self._averaged(rows, points, placed, needed=ops.sum(has_gap) * points)
        return ops.where(has_gap[:, None], found[ops.argsort(order)], plain)

    def _averaged(
        self: Any, rows: "_Rows", points: int, placed: _Placer, needed: Tensor | None = None
    ) -> Tensor:
        """Goes through each row at each point, in equal batches. The last repeats its end."""
        total = rows.count * points
        batches = total // ((self.batch_size + rows.samples - 1) // rows.samples) + 1
        size = (total + batches - 1) // batches

        def log_sums(start: Tensor) -> Tensor:
            indices = ops.minimum(start + ops.arange(size), total - 1)
            versions = placed(rows.versions(indices // points), indices % points)
            parts = ops.split(versions, [self.n], -1) if self.n_context else [versions]
            return ops.logsumexp(self.flow.log_prob(*parts), 0)

        def step(nothing: None, start: Tensor) -> tuple[None, Tensor]:
            if needed is None:
                return None, log_sums(start)
            return None, ops.cond(start < needed, log_sums, lambda _: ops.zeros(size), start)

        found = ops.scan(step, None, ops.arange(batches) * size)[1]
        found = ops.reshape(ops.reshape(found, (batches * size,))[:total], (rows.count, points))
        return found + ops.astype(rows.log_weight, float)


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
        self.count, self.samples, width = values.shape[0], samples, layer.n_columns
        self.log_weight = -ops.log(wide(samples))  # of each version
        self._layer, self._values, self._errors = layer, values, errors
        self._is_missing = None
        if bounds is not None:
            self._is_missing = ops.isnan(self._values)
            self._values = ops.where(self._is_missing, 1, self._values)
            low, high = ops.unstack(bounds, axis=-1)
            is_usable = self._is_missing & ops.isfinite(high - low) & (low < high)
            self._low = ops.where(is_usable, low, math.nan)
            self._span = ops.where(is_usable, high - low, 1)
            self._ranks = ops.maximum(ops.cumsum(self._is_missing, -1) - 1, 0)
            self._lattice = _lattice(samples, width)
            # A context has no density of its own, so it is averaged over and not integrated.
            log_volume = ops.sum(ops.log(wide(self._span[:, : layer.n])), -1, keepdims=True)
            self.log_weight = self.log_weight + log_volume
        if errors is not None:
            if self._is_missing is not None:
                self._errors = ops.where(self._is_missing, 0, errors)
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
            values = ops.broadcast_to(values, noise.shape)  # a model need not use the noise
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
