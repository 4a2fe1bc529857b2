"""Fully connected layers."""

from isolayer.layers.activation import Activation, resolve
from isolayer.spec import (
    Buffer,
    Layer,
    Tensor,
    Trainable,
    buffer,
    init,
    ops,
    shaped,
    static,
    trainable,
)


class Dense(Layer):
    """`activation(x @ weight + bias)`. Pass `bias=None` for no bias.

    It is like `nn.Linear`, but `weight` is [n_in, n_out].

    >>> lower(layers.Dense(2, 1, weight=[[1], [10]], bias=[0.5]), "numpy")([1, 2])
    array([21.5])
    """

    n_in: int = static()
    n_out: int = static()
    activation: Activation = static(default=None)
    weight: Trainable = trainable("n_in n_out", default=init.glorot)
    bias: Trainable = trainable("n_out", default=init.zeros)

    def __post_init__(self) -> None:
        resolve(self.activation)

    @shaped("... n_in")
    def forward(self, x: Tensor) -> Tensor:
        return resolve(self.activation)(ops.linear(x, self.weight, self.bias))


class MaskedDense(Layer):
    """`activation(x @ where(mask, weight, 0) + bias)`. The mask is saved, but never trained.

    >>> lower(layers.MaskedDense(2, 1, mask=[[0], [1]], weight=[[1], [10]]), "numpy")([1, 2])
    array([20.])
    """

    n_in: int = static()
    n_out: int = static()
    mask: Buffer = buffer("n_in n_out", dtype=bool)
    activation: Activation = static(default=None)
    weight: Trainable = trainable("n_in n_out", default=init.glorot, mask="mask")
    bias: Trainable = trainable("n_out", default=init.zeros)

    def __post_init__(self) -> None:
        resolve(self.activation)

    @shaped("... n_in")
    def forward(self, x: Tensor) -> Tensor:
        return resolve(self.activation)(ops.linear(x, self.weight, self.bias))
