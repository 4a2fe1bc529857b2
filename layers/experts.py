"""A sparse mixture of experts, after the Switch Transformer (Fedus et al., 2022)."""

import math

from isolayer.layers.activation import Activation, resolve
from isolayer.layers.dense import Dense
from isolayer.layers.options import check_count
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


class GroupedDense(Layer):
    """One matrix for each expert, of which each row takes the one that its id names."""

    experts: int = static()
    n_in: int = static()
    n_out: int = static()
    weight: Trainable = trainable("experts n_in n_out")

    @shaped("... n_in", "int[...]")
    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        return ops.grouped_matmul(x, self.weight, ids)


class MixtureOfExperts(Layer):
    """Sends each token to the `k` experts of its highest scores, and drops none.

    Expert e gives `activation(x @ up.weight[e]) @ down.weight[e]`. The result is the sum of the
    chosen experts, each times its entry of `softmax(router(x))`. Equal scores go to the lowest
    index. Add a small multiple of `balancing_loss(x)` to your loss, so that all experts get tokens.

    >>> model = lower(layers.MixtureOfExperts(4, hidden=6, experts=5, k=2), "numpy")
    >>> model(np.ones((3, 7, 4))).shape, model.balancing_loss(np.zeros((3, 7, 4))).round(3)
    ((3, 7, 4), np.float64(1.0))
    """

    n: int = static()
    hidden: int = static()
    experts: int = static()
    k: int = static()
    activation: Activation = static(default="relu")

    def __post_init__(self) -> None:
        for name in ("n", "hidden", "experts", "k"):
            check_count(name, getattr(self, name))
        if self.k > self.experts:
            raise SpecError(f"field 'k' is {self.k}. Give at most experts={self.experts}.")
        resolve(self.activation)

    @child
    def router(self) -> Dense:
        return Dense(self.n, self.experts, bias=None)

    @child
    def up(self) -> GroupedDense:
        return self._matrices(self.n, self.hidden)

    @child
    def down(self) -> GroupedDense:
        return self._matrices(self.hidden, self.n)

    def _matrices(self, n_in: int, n_out: int) -> GroupedDense:
        """Each starts as a Dense's does. `init.glorot` would take the experts for a window."""
        limit = math.sqrt(6 / (n_in + n_out))
        return GroupedDense(self.experts, n_in, n_out, init.uniform(-limit, limit))

    @shaped("... n")
    def forward(self, x: Tensor) -> Tensor:
        gates, chosen = self.route(x)
        copies = ops.broadcast_to(x[..., None, :], (*chosen.shape, self.n))
        hidden = resolve(self.activation)(self.up(copies, chosen))
        return (gates[..., None, :] @ self.down(hidden, chosen))[..., 0, :]

    @shaped("... n")
    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's gates and its experts, both [..., k], from the highest score down."""
        probabilities, chosen = self._choices(x)
        return ops.take_along_axis(probabilities, chosen), chosen

    @shaped("... n")
    def balancing_loss(self, x: Tensor) -> Tensor:
        """One number for all of `x`, which is 1 if the load is even. It runs only the router.

        It is `experts * sum(f * p)`, for each expert's share f of the choices, and its mean
        probability p. With no token it is 0.
        """
        tokens = math.prod(x.shape[:-1])
        probabilities, chosen = self._choices(ops.reshape(x, (tokens, self.n)))
        count = ops.maximum(tokens, 1)
        shares = ops.scatter_add(ops.zeros(self.experts, int), chosen, 1) / (self.k * count)
        means = ops.sum(probabilities, 0) / count
        return ops.sum(self.experts * shares * means)

    def _choices(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """It ranks the scores, since probabilities that underflow would tie."""
        scores = self.router(x)
        return ops.softmax(scores), ops.top_k(scores, self.k)[1]
