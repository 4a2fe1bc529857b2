"""A top-k sparse autoencoder, after Gao et al. (2024)."""

import math

from isolayer.layers.dense import Dense
from isolayer.layers.options import check_count, check_share
from isolayer.spec import Buffer, Layer, SpecError, Tensor, buffer, child, init, ops, shaped, static


class SparseAutoencoder(Layer):
    """Rebuilds each sample from at most `k` of `n_features` features.

    `idle` counts the training batches since each feature last fired, up to `dead_after`.

    >>> features = lower(layers.SparseAutoencoder(4, 32, k=3), "numpy").encode(np.ones(4))
    >>> features.shape, int(np.count_nonzero(features))
    ((32,), 3)
    """

    n: int = static()
    n_features: int = static()
    k: int = static()
    dead_after: int = static(default=100)
    revival: float = static(default=1 / 32)
    idle: Buffer = buffer("n_features", dtype=int, default=init.zeros)

    def __post_init__(self) -> None:
        for name in ("n", "n_features", "k", "dead_after"):
            check_count(name, getattr(self, name))
        check_share("revival", self.revival)
        if self.k > self.n_features:
            raise SpecError(f"field 'k' is {self.k}. Give at most n_features={self.n_features}.")

    @child
    def encoder(self) -> Dense:
        return Dense(self.n, self.n_features)

    @child
    def decoder(self) -> Dense:
        return Dense(self.n_features, self.n)

    @shaped("... n")
    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self._kept(self._activations(x)))

    @shaped("... n")
    def encode(self, x: Tensor) -> Tensor:
        return self._kept(self._activations(x))

    @shaped("... n_features")
    def decode(self, features: Tensor) -> Tensor:
        return self.decoder(features)

    @shaped()
    def dead(self) -> Tensor:
        """Whether each feature has been idle for `dead_after` batches."""
        return self.idle >= self.dead_after

    @shaped("... n")
    def loss(self, x: Tensor) -> Tensor:
        """Each sample's mean squared error. With the weight `revival`, dead features learn it."""
        activations = self._activations(x)
        error = x - self.decoder(self._kept(activations))
        loss = ops.mean(ops.square(error), -1)
        if not self.revival:
            return loss
        dead, count = self.dead(), min(self.n_features, max(1, self.n // 2))
        spare = ops.keep_top_k(ops.where(dead, activations, 0), count) @ self.decoder.weight
        missed = ops.mean(ops.square(ops.stop_gradient(error) - spare), -1)
        return loss + ops.where(ops.any(dead), self.revival * missed, 0)

    def _activations(self, x: Tensor) -> Tensor:
        return ops.relu(self.encoder(x - self.decoder.bias))

    def _kept(self, activations: Tensor) -> Tensor:
        features = ops.keep_top_k(activations, self.k)
        if self.training:
            samples = math.prod(features.shape[:-1])
            fired = ops.any(ops.reshape(features, (samples, self.n_features)) > 0, axis=0)
            idle = ops.minimum(self.idle + ops.minimum(samples, 1), self.dead_after)
            self.idle.assign(ops.where(fired, 0, idle))
        return features
