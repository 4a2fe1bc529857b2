"""Recurrent layers over [batch, time, n_in]. Their gates stand in the order that PyTorch's do."""

from isolayer.layers.options import check_flag
from isolayer.spec import Layer, Tensor, Trainable, init, ops, shaped, static, trainable


class GRU(Layer):
    """A gated recurrent unit, which gives its hidden state at each time.

    The gates are reset, update and candidate. With `reverse` it starts from the last time.

    >>> lower(layers.GRU(4, 8), "numpy")(np.ones((5, 3, 4))).shape
    (5, 3, 8)
    """

    n_in: int = static()
    n: int = static()
    reverse: bool = static(default=False)
    input_weight: Trainable = trainable("n_in 3*n", default=init.glorot)
    hidden_weight: Trainable = trainable("n 3*n", default=init.glorot)
    input_bias: Trainable = trainable("3*n", default=init.zeros)
    hidden_bias: Trainable = trainable("3*n", default=init.zeros)

    def __post_init__(self) -> None:
        check_flag("reverse", self.reverse)

    @shaped("batch time n_in")
    def forward(self, x: Tensor) -> Tensor:
        return self.unroll(x)[0]

    @shaped("batch time n_in", "batch n")
    def unroll(self, x: Tensor, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Starts from a given state, and gives the outputs and the last state."""
        if hidden is None:
            hidden = ops.zeros((x.shape[0], self.n))
        inputs = ops.linear(x, self.input_weight, self.input_bias)
        hidden, outputs = ops.scan(self._step, hidden, inputs, axis=1, reverse=self.reverse)
        return outputs, hidden

    def _step(self, hidden: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        x_reset, x_update, x_new = ops.split(inputs, 3, axis=-1)
        recurrent = ops.linear(hidden, self.hidden_weight, self.hidden_bias)
        h_reset, h_update, h_new = ops.split(recurrent, 3, axis=-1)
        candidate = ops.tanh(x_new + ops.sigmoid(x_reset + h_reset) * h_new)
        hidden = candidate + ops.sigmoid(x_update + h_update) * (hidden - candidate)
        return hidden, hidden


class LSTM(Layer):
    """A long short-term memory, which gives its hidden state at each time.

    The gates are input, forget, candidate and output. With `reverse` it starts from the last time.

    >>> outputs, hidden, cell = lower(layers.LSTM(4, 8), "numpy").unroll(np.ones((5, 3, 4)))
    >>> outputs.shape, hidden.shape
    ((5, 3, 8), (5, 8))
    """

    n_in: int = static()
    n: int = static()
    reverse: bool = static(default=False)
    input_weight: Trainable = trainable("n_in 4*n", default=init.glorot)
    hidden_weight: Trainable = trainable("n 4*n", default=init.glorot)
    bias: Trainable = trainable("4*n", default=init.zeros)

    def __post_init__(self) -> None:
        check_flag("reverse", self.reverse)

    @shaped("batch time n_in")
    def forward(self, x: Tensor) -> Tensor:
        return self.unroll(x)[0]

    @shaped("batch time n_in", "batch n", "batch n")
    def unroll(
        self, x: Tensor, hidden: Tensor | None = None, cell: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Starts from a given state, and gives the outputs and the last hidden and cell states."""
        zeros = ops.zeros((x.shape[0], self.n))
        start = zeros if hidden is None else hidden, zeros if cell is None else cell
        inputs = ops.linear(x, self.input_weight, self.bias)
        (hidden, cell), outputs = ops.scan(self._step, start, inputs, axis=1, reverse=self.reverse)
        return outputs, hidden, cell

    def _step(
        self, state: tuple[Tensor, Tensor], inputs: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        hidden, cell = state
        write, keep, candidate, show = ops.split(inputs + hidden @ self.hidden_weight, 4, axis=-1)
        cell = ops.sigmoid(keep) * cell + ops.sigmoid(write) * ops.tanh(candidate)
        hidden = ops.sigmoid(show) * ops.tanh(cell)
        return (hidden, cell), hidden
