"""The distributions that a flow maps its data to."""

import math

from isolayer.layers.options import check_count, check_positive
from isolayer.spec import Layer, Tensor, ops, shaped, static


class Normal(Layer):
    """`n` independent standard normal numbers.

    >>> lower(layers.Normal(1), "numpy").log_prob([[0], [1]]).round(3)
    array([-0.919, -1.419])
    """

    n: int = static()

    def __post_init__(self) -> None:
        check_count("n", self.n)

    @shaped("... n")
    def log_prob(self, x: Tensor) -> Tensor:
        return -0.5 * ops.sum(ops.square(x), -1) - self.n / 2 * math.log(2 * math.pi)

    @shaped()
    def sample(self, count: int) -> Tensor:
        return ops.random.normal((count, self.n))


class Uniform(Layer):
    """`n` independent numbers from -bound to bound. Outside, `log_prob` is -inf.

    >>> np.exp(lower(layers.Uniform(1, bound=2), "numpy").log_prob([[0], [3]]))
    array([0.25, 0.  ])
    """

    n: int = static()
    bound: float = static(default=5.0)

    def __post_init__(self) -> None:
        check_count("n", self.n)
        check_positive("bound", self.bound)

    @shaped("... n")
    def log_prob(self, x: Tensor) -> Tensor:
        # `x * 0` keeps a NaN, and makes the gradient 0 rather than None.
        log_density = x * 0 - math.log(2 * self.bound)
        return ops.sum(ops.where(ops.abs(x) > self.bound, -math.inf, log_density), -1)

    @shaped()
    def sample(self, count: int) -> Tensor:
        return ops.random.uniform((count, self.n), -self.bound, self.bound)
