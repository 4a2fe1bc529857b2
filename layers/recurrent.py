"""Recurrent layers over [batch, time, n_in]. Their gates stand in the order that PyTorch's do."""

import math
from typing import Any

from isolayer.layers.options import check_flag
from isolayer.spec import Layer, Tensor, Trainable, init, ops, shaped, static, trainable

_States = tuple[Tensor, ...]


def _unrolled(
    layer: Any, x: Tensor, bias: Tensor, start: _States, lengths: Tensor | None
) -> _States:
    """The outputs, and then the last states. The first of a layer's states is its output."""

    def step(states: _States, inputs: Tensor) -> tuple[_States, Tensor]:
        states = layer._step(inputs, *states)
        return states, states[0]

    def step_unless_padding(old: _States, given: _States) -> tuple[_States, Tensor]:
        inputs, is_real = given
        new = layer._step(inputs, *old)
        # Masked later: a `where` that alone read these would guard each gate's gradient.
        return tuple(ops.where(is_real, *pair) for pair in zip(new, old, strict=True)), new[0]

    if lengths is None:
        inputs = ops.linear(x, layer.input_weight, bias)
        last, outputs = ops.scan(step, start, inputs, axis=1, reverse=layer.reverse)
        return outputs, *last
    is_real = (ops.arange(x.shape[1]) < lengths[:, None])[..., None]
    # Padding goes before the product, where a NaN would reach the weight's gradient.
    given = ops.linear(ops.where(is_real, x, 0), layer.input_weight, bias), is_real
    last, outputs = ops.scan(step_unless_padding, start, given, axis=1, reverse=layer.reverse)
    fits = ((lengths >= 0) & (lengths <= x.shape[1]))[:, None]
    outputs = ops.where(is_real & fits[:, None], outputs, ops.where(fits[:, None], 0, math.nan))
    return outputs, *(ops.where(fits, state, math.nan) for state in last)


class GRU(Layer):
    """A gated recurrent unit, which gives its hidden state at each time.

    The gates are reset, update and candidate. With `reverse` it starts from the last time.

    With `lengths`, each row ends at its own length, as in PyTorch's packed sequences. The outputs
    after that are 0. A length below 0 or above `time` makes its row NaN.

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

    @shaped("batch time n_in", "int[batch]")
    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.unroll(x, lengths=lengths)[0]

    @shaped("batch time n_in", "batch n", "int[batch]")
    def unroll(
        self, x: Tensor, hidden: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Starts from a given state, and gives the outputs and the last state."""
        if hidden is None:
            hidden = ops.zeros((x.shape[0], self.n))
        outputs, hidden = self._run(x, hidden, lengths)
        return outputs, hidden

    # A method of its own, so that its loop is not printed again for each default.
    @shaped("batch time n_in", "batch n", "int[batch]")
    def _run(
        self, x: Tensor, hidden: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        outputs, hidden = _unrolled(self, x, self.input_bias, (hidden,), lengths)
        return outputs, hidden

    def _step(self, inputs: Tensor, hidden: Tensor) -> _States:
        x_reset, x_update, x_new = ops.split(inputs, 3, axis=-1)
        recurrent = ops.linear(hidden, self.hidden_weight, self.hidden_bias)
        h_reset, h_update, h_new = ops.split(recurrent, 3, axis=-1)
        candidate = ops.tanh(x_new + ops.sigmoid(x_reset + h_reset) * h_new)
        hidden = candidate + ops.sigmoid(x_update + h_update) * (hidden - candidate)
        return (hidden,)


class LSTM(Layer):
    """A long short-term memory, which gives its hidden state at each time.

    The gates are input, forget, candidate and output. `reverse` and `lengths` are as in `GRU`.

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

    @shaped("batch time n_in", "int[batch]")
    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.unroll(x, lengths=lengths)[0]

    @shaped("batch time n_in", "batch n", "batch n", "int[batch]")
    def unroll(
        self,
        x: Tensor,
        hidden: Tensor | None = None,
        cell: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Starts from a given state, and gives the outputs and the last hidden and cell states."""
        zeros = ops.zeros((x.shape[0], self.n))
        start = zeros if hidden is None else hidden, zeros if cell is None else cell
        outputs, hidden, cell = self._run(x, *start, lengths)
        return outputs, hidden, cell

    @shaped("batch time n_in", "batch n", "batch n", "int[batch]")
    def _run(
        self, x: Tensor, hidden: Tensor, cell: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        outputs, hidden, cell = _unrolled(self, x, self.bias, (hidden, cell), lengths)
        return outputs, hidden, cell

    def _step(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> _States:
        write, keep, candidate, show = ops.split(inputs + hidden @ self.hidden_weight, 4, axis=-1)
        cell = ops.sigmoid(keep) * cell + ops.sigmoid(write) * ops.tanh(candidate)
        hidden = ops.sigmoid(show) * ops.tanh(cell)
        return hidden, cell
