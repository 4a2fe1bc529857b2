"""The masked autoregressive bijector of Papamakarios et al. (2017)."""

import itertools

import numpy as np

from isolayer.layers.activation import resolve
from isolayer.layers.dense import MaskedDense
from isolayer.layers.flows.context import joined, require_context
from isolayer.layers.flows.coupling import Conditioned, affine
from isolayer.layers.sequential import Sequential
from isolayer.spec import Tensor, child, init, ops, shaped, static


class OrderedDense(MaskedDense):
    """An input reaches only outputs of its rank or above, even after the mask has regrown."""

    ranks_in: tuple[int, ...] = static(default=())
    ranks_out: tuple[int, ...] = static(default=())

    @shaped("... n_in")
    def forward(self, x: Tensor) -> Tensor:
        weight = ops.where(ops.asarray(self.ranks_in)[:, None] <= self.ranks_out, self.weight, 0)
        return resolve(self.activation)(ops.linear(x, weight, self.bias))


class MaskedAutoregressive(Conditioned):
    """Scales and shifts each column by those before it. `inverse` runs the network `n` times.

    >>> lower(layers.MaskedAutoregressive(2), "numpy")([1, 2])  # it starts as the identity
    (array([1., 2.]), array(0.))
    """

    @child
    def network(self) -> Sequential:
        """A unit of rank r reads the context and the first r columns."""
        least = 0 if self.n_context or self.n == 1 else 1
        ranks = [
            (*range(1, self.n + 1), *[0] * self.n_context),
            *(
                tuple(least + i * (self.n - least) // size for i in range(size))
                for size in self.hidden
            ),
            (*range(self.n),) * 2,
        ]
        layers: list[OrderedDense] = []
        for before, after in itertools.pairwise(ranks):
            is_last = len(layers) == len(self.hidden)
            layer = OrderedDense(
                len(before),
                len(after),
                np.less_equal.outer(before, after),
                None if is_last else self.activation,
                init.zeros if is_last else init.he,
                ranks_in=before,
                ranks_out=after,
            )
            layers.append(layer)
        return Sequential(layers)

    def _moved(
        self, x: Tensor, given: Tensor, context: Tensor | None, inverse: bool
    ) -> tuple[Tensor, Tensor]:
        shift, stretch = ops.split(self.network(joined(given, context)), 2, axis=-1)
        y, log_slopes = affine(x, shift, stretch, inverse)
        return y, ops.sum(log_slopes, -1)

    @shaped("... n", "... n_context")
    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        require_context(self.n_context, context)
        return self._moved(x, x, context, inverse=False)

    @shaped("... n", "... n_context")
    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        require_context(self.n_context, context)

        def settle_a_column(found: tuple[Tensor, Tensor], _: Tensor) -> tuple[object, None]:
            return self._moved(y, found[0], context, inverse=True), None

        start = ops.zeros_like(y), ops.zeros(y.shape[:-1])
        return ops.scan(settle_a_column, start, ops.arange(self.n))[0]
