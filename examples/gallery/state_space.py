"""The selective state-space block of Mamba (Gu and Dao, 2023)."""

import numpy as np

from isolayer import Layer, Tensor, Trainable, child, init, ops, shaped, trainable
from isolayer.layers import Conv, Dense


def decay_rates(shape: tuple[int, int]) -> np.ndarray:
    return np.broadcast_to(np.log(np.arange(1, shape[1] + 1)), shape)


class SelectiveStateSpace(Layer):
    n: int
    n_state: int = 16
    rank: int = 8
    log_rate: Trainable = trainable("2*n n_state", default=decay_rates)
    skip: Trainable = trainable("2*n", default=init.ones)

    @child
    def expand(self) -> Layer:
        return Dense(self.n, 4 * self.n, bias=None)

    @child
    def conv(self) -> Layer:
        return Conv(2 * self.n, 2 * self.n, (4,), padding=[(3, 0)], groups=2 * self.n)

    @child
    def select(self) -> Layer:
        return Dense(2 * self.n, self.rank + 2 * self.n_state, bias=None)

    @child
    def step_size(self) -> Layer:
        return Dense(self.rank, 2 * self.n, "softplus")

    @child
    def contract(self) -> Layer:
        return Dense(2 * self.n, self.n, bias=None)

    @shaped("batch time n")
    def forward(self, x: Tensor) -> Tensor:
        x, gate = ops.split(self.expand(x), 2, axis=-1)
        x = ops.silu(self.conv(x))
        low, b, c = ops.split(self.select(x), [self.rank, self.rank + self.n_state], axis=-1)
        step = self.step_size(low)
        decay = ops.exp(step[..., None] * -ops.exp(self.log_rate))
        states = ops.linear_recurrence(decay, (step * x)[..., None] * b[:, :, None], axis=1)
        y = ops.einsum("btds,bts->btd", states, c) + x * self.skip
        return self.contract(y * ops.silu(gate))


state_space = SelectiveStateSpace(3, n_state=2, rank=2)
