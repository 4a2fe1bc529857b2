"""A deep equilibrium layer (Bai et al., 2019): the `z` that equals `tanh(z @ weight + dense(x))`.

It iterates until `z` stops moving. Its gradient is the fixed point of another iteration, so
neither pass keeps its steps.
"""

from collections.abc import Callable

from isolayer import Layer, Tensor, Trainable, child, init, ops, shaped, trainable
from isolayer.layers import Dense

Pair = tuple[Tensor, Tensor]
TOLERANCE, MAX_STEPS = 1e-4, 50


def fixed_point(function: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    def is_moving(state: Pair) -> Tensor:
        old, new = state
        return ops.sum((new - old) ** 2) > TOLERANCE**2 * ops.sum(new**2)

    def step(state: Pair) -> Pair:
        return state[1], function(state[1])

    return ops.while_loop(is_moving, step, (start, function(start)), MAX_STEPS)[1]


def implicit_gradient(upstream: Tensor, z: Tensor, injected: Tensor, weight: Tensor) -> Pair:
    slope = 1 - z * z
    inner = slope * fixed_point(lambda u: (slope * u) @ weight.T + upstream, upstream)
    return inner, z.T @ inner


@ops.custom_gradient(implicit_gradient)
def equilibrium_of(injected: Tensor, weight: Tensor) -> Tensor:
    return fixed_point(lambda z: ops.tanh(z @ weight + injected), ops.tanh(injected))


class Equilibrium(Layer):
    n_in: int
    n: int
    weight: Trainable = trainable("n n", default=init.normal(0.02))

    @child
    def inject(self) -> Layer:
        return Dense(self.n_in, self.n)

    @shaped("batch n_in")
    def forward(self, x: Tensor) -> Tensor:
        return equilibrium_of(self.inject(x), self.weight)


equilibrium = Equilibrium(3, 4)
