"""Flows: a bijector that takes the data to a latent distribution."""

import math
from collections.abc import Sequence
from typing import Any

from isolayer.layers.flows.autoregressive import MaskedAutoregressive
from isolayer.layers.flows.chain import Chain, applied, check_bijector
from isolayer.layers.flows.columns import Reverse
from isolayer.layers.flows.context import context_size, joined, require_context
from isolayer.layers.flows.coupling import Conditioned, RollingSplineCoupling
from isolayer.layers.flows.latents import Normal, check_latent
from isolayer.layers.options import check_count
from isolayer.spec import Layer, SpecError, Tensor, child, ops, shaped, static

_STAND_IN = 0.5  # for a row that is not finite; unlike 0, a log or a logit takes it


def check_flow(field: str, flow: object) -> None:
    if not isinstance(flow, Layer) or not all(
        hasattr(flow, name) for name in ("n", "n_context", "log_prob", "sample")
    ):
        raise SpecError(f"field {field!r} holds {flow!r}. Give a flow, such as SplineFlow(n).")


def require_column_and_grid(n: int, column: int, grid: Tensor) -> None:
    ops.require(column < n, f"there is no such column. Give 0 to {n - 1}.")
    ops.require(grid.shape[0] >= 2, "the grid is too short. Give it at least 2 points.")


def normalized(log_prob: Tensor, grid: Tensor) -> Tensor:
    """The density whose trapezoids over the grid add up to 1, unless it is 0 everywhere."""
    peak = ops.stop_gradient(ops.max(log_prob, -1, keepdims=True))
    density = ops.exp(log_prob - ops.where(peak == -math.inf, 0, peak))
    strips = (density[..., 1:] + density[..., :-1]) * ops.abs(ops.diff(grid)) / 2
    area = ops.sum(strips, -1, keepdims=True)
    return density / ops.where(area == 0, math.inf, area)


class _Density(Layer):
    """The methods of a layer that has `bijector`, `latent`, `n` and `n_context`."""

    @shaped("... n", "... n_context")
    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The same as `log_prob`."""
        return self.log_prob(x, context)

    @shaped("... n", "... n_context")
    def log_prob(self: Any, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The log-density of each row. One that is not finite adds nothing to any gradient."""
        require_context(self.n_context, context)
        given = joined(x, context)
        is_finite = ops.all(ops.isfinite(given), -1, keepdims=True)
        x = ops.where(is_finite, x, _STAND_IN)
        context = None if context is None else ops.where(is_finite, context, _STAND_IN)
        z, log_det = applied(self.bijector, "forward", x, context)
        log_prob = self.latent.log_prob(z) + log_det
        is_possible = is_finite[..., 0] & (log_prob != -math.inf)
        log_prob = ops.where(is_possible, log_prob, -math.inf)
        return ops.where(ops.any(ops.isnan(given), -1), math.nan, log_prob)

    @shaped("... n_context")
    def sample(self: Any, count: int, context: Tensor | None = None) -> Tensor:
        """[count, n] samples; or [..., count, n], for each row of a context."""
        require_context(self.n_context, context)
        if context is None:
            return applied(self.bijector, "inverse", self.latent.sample(count), None)[0]
        rows = (*context.shape[:-1], count)
        z = ops.reshape(self.latent.sample(math.prod(rows)), (*rows, self.n))
        context = ops.broadcast_to(context[..., None, :], (*rows, self.n_context))
        return applied(self.bijector, "inverse", z, context)[0]

    @shaped("... n", "points", "... n_context")
    def posterior(
        self: Any, x: Tensor, column: int, grid: Tensor, context: Tensor | None = None
    ) -> Tensor:
        """The density of one column at each point of a sorted grid, given the other columns.

        It integrates to 1 over the grid by the trapezoid rule, unless it is 0 everywhere.
        """
        require_context(self.n_context, context)
        require_column_and_grid(self.n, column, grid)
        rows = ops.where(ops.arange(self.n) == column, grid[:, None], x[..., None, :])
        if context is not None:
            context = ops.broadcast_to(context[..., None, :], (*rows.shape[:-1], self.n_context))
        return normalized(self.log_prob(rows, context), grid)


class Flow(_Density):
    """The density of data that `bijector` takes to the distribution `latent`.

    >>> flow = lower(layers.Flow(layers.Scale(2), layers.Uniform(1, bound=1)), "numpy")
    >>> np.exp(flow.log_prob([[0.25], [0.75]]))
    array([1., 0.])
    """

    bijector: Layer
    latent: Layer

    def __post_init__(self) -> None:
        check_bijector("bijector", self.bijector)
        check_latent("latent", self.latent)

    @property
    def n(self: Any) -> int:
        return self.latent.n

    @property
    def n_context(self) -> int:
        return context_size(self.bijector)


class _NormalFlow(_Density, Conditioned):
    @child
    def latent(self) -> Normal:
        return Normal(self.n)


class SplineFlow(_NormalFlow):
    """Rolling spline couplings onto a normal latent, for columns of about unit scale.

    >>> flow = lower(layers.SplineFlow(2), "numpy")
    >>> flow.log_prob([0, 0]).round(3).item(), flow.sample(10).shape
    (-1.838, (10, 2))
    """

    depth: int | None = static(default=None)
    bins: int = static(default=16)
    bound: float = static(default=5.0)

    @child
    def bijector(self) -> RollingSplineCoupling:
        shared = self.n, self.n_context, self.hidden, self.activation
        return RollingSplineCoupling(*shared, self.depth, self.bins, self.bound)


class MaskedAutoregressiveFlow(_NormalFlow):
    """`depth` masked autoregressive bijectors, in alternate orders, onto a normal latent.

    >>> flow = lower(layers.MaskedAutoregressiveFlow(2, depth=2), "numpy")
    >>> flow.log_prob([0, 0]).round(3).item(), flow.sample(10).shape
    (-1.838, (10, 2))
    """

    depth: int = static(default=5)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("depth", self.depth)

    @child
    def bijector(self) -> Chain:
        shared = self.n, self.n_context, self.hidden, self.activation
        pairs = ((MaskedAutoregressive(*shared), Reverse()) for _ in range(self.depth))
        return Chain([layer for pair in pairs for layer in pair][:-1])


class FlowEnsemble(_Density):
    """The equal mixture of several flows. Train them apart, by the mean of `log_probs`.

    >>> flows = [layers.Flow(layers.Scale(factor), layers.Uniform(1, bound=1)) for factor in (1, 2)]
    >>> ensemble = lower(layers.FlowEnsemble(flows), "numpy")
    >>> np.exp(ensemble.log_probs([0.75])), np.exp(ensemble.log_prob([0.75])).item()
    (array([0.5, 0. ]), 0.25)
    """

    flows: Sequence[Any]

    def __post_init__(self) -> None:
        fix = "Write FlowEnsemble([SplineFlow(n) for _ in range(4)])."
        if not isinstance(self.flows, list | tuple) or not self.flows:
            raise SpecError(f"field 'flows' lists none. {fix}")
        for flow in self.flows:
            check_flow("flows", flow)
        if len({*self.flows}) < len(self.flows):
            raise SpecError(f"field 'flows' has one flow twice, which ties their weights. {fix}")
        for name in ("n", "n_context"):
            if len(sizes := {getattr(flow, name) for flow in self.flows}) > 1:
                raise SpecError(f"its flows have {name} = {sorted(sizes)}. Give them the same.")

    @property
    def n(self) -> int:
        return self.flows[0].n

    @property
    def n_context(self) -> int:
        return self.flows[0].n_context

    @shaped("... n", "... n_context")
    def log_probs(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The log-density of each row under each flow, along a last axis."""
        require_context(self.n_context, context)
        return ops.stack([flow.log_prob(x, context) for flow in self.flows], -1)

    @shaped("... n", "... n_context")
    def log_prob(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The logarithm of the flows' mean density."""
        return ops.logsumexp(self.log_probs(x, context), -1) - math.log(len(self.flows))

    @shaped("... n_context")
    def sample(self, count: int, context: Tensor | None = None) -> Tensor:
        """As a flow's `sample`. Each sample comes from a flow that is picked at random."""
        require_context(self.n_context, context)
        samples = self.flows[0].sample(count, context)
        picks = ops.random.integers((*samples.shape[:-1], 1), 0, len(self.flows))
        for index, flow in enumerate(self.flows[1:], 1):
            samples = ops.where(picks == index, flow.sample(count, context), samples)
        return samples
