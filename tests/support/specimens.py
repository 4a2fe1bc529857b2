"""Layers that between them use every feature of a spec."""

import numpy as np

from isolayer.layers import Dense, MaskedDense, Sequential, TopK
from isolayer.spec import (
    Buffer,
    Layer,
    Tensor,
    Trainable,
    buffer,
    child,
    init,
    ops,
    shaped,
    static,
    trainable,
)


class SparseDense(Layer):
    n_in: int = static()
    n_out: int = static()
    mask: Buffer = buffer("n_in n_out", dtype=bool, default=init.bernoulli(0.5))
    weight: Trainable = trainable("n_in n_out", default=init.glorot, mask="mask")
    bias: Trainable = trainable("n_out", default=init.zeros)

    @shaped("... n_in")
    def forward(self, x: Tensor) -> Tensor:
        return ops.relu(x @ self.weight + self.bias)


class Scale(Layer):
    weight: Trainable = trainable("", default=2.0)

    @shaped("...")
    def forward(self, x):
        return x * self.weight


class Offset(Layer):
    """A float buffer, one that names its dtype, an integer one, and NumPy constants."""

    weight: Trainable = trainable("3", default=init.ones)
    offset: Buffer = buffer("1", default=[1.0])
    precise: Buffer = buffer("1", default=[257.0], dtype="float32")
    order: Buffer = buffer("3", default=[2, 0, 1], dtype=int)

    @shaped("... 3")
    def forward(self, x):
        x = ops.where(np.array([True, False, True]), x * self.weight, 0.5)
        x = x @ (np.arange(300.0).reshape(3, 100) / 256) @ np.eye(100, 3)
        return np.array([0.1, 0.2, 0.3]) * x + self.offset + self.order


class Centre(Layer):
    """Assigns buffers while training."""

    n: int
    mean: Buffer = buffer("n", default=init.zeros)
    calls: Buffer = buffer("", default=0, dtype=int)

    @shaped("batch n")
    def forward(self, x):
        before = self.mean
        if self.training:
            self.mean.assign(before + ops.sum(x, axis=0) / 8)
            self.calls.assign(self.calls + 1)
        return x * before - self.mean


class Counter(Layer):
    """Assigns a buffer in either mode."""

    calls: Buffer = buffer("", default=0, dtype=int)

    @shaped("...")
    def forward(self, x):
        self.calls.assign(self.calls + 1)
        return x * self.calls


class Classifier(Layer):
    """Derived children, a dict of them, several methods, and every kind of argument."""

    n: int = static()
    classes: tuple = static(default=(2, 3))

    @child
    def body(self):
        return Sequential(
            [MaskedDense(self.n, 6, init.bernoulli(0.5)), ops.tanh, TopK(k=2, axis=-1)]
        )

    @child
    def heads(self):
        return {f"head {count}": Dense(6, count) for count in self.classes}

    @shaped("... n", "... n")
    def forward(self, x, shift=None):
        hidden = self.body(x if shift is None else x + shift)
        return tuple(head(hidden) for head in self.heads.values())

    @shaped("batch n", "int[batch]")
    def loss(self, x, labels):
        """Cross-entropy of the last head, with a penalty on the first layer."""
        _, logits = self.forward(x)
        chosen = ops.one_hot(labels, self.classes[-1]) * ops.log_softmax(logits)
        return ops.sum(self.body.layers[0].weight ** 2) - ops.sum(chosen)

    @shaped("batch n")
    def strongest(self, x, *, count: int = 1):
        return ops.keep_top_k(x, count, by="magnitude") / x.shape[0]


def shared_stack():
    scale = Scale()
    return Sequential([scale, Sequential([scale, scale])])


def shared_centre():
    centre = Centre(3)
    return Sequential([centre, Dense(3, 3), centre])


def sparse_network():
    mask = np.arange(24).reshape(4, 6) % 3 > 0
    return Sequential([MaskedDense(4, 6, mask, "relu"), TopK(fraction=0.5), SparseDense(6, 3)])
