"""A stack of dense layers."""

import itertools
from collections.abc import Sequence

from isolayer.layers.activation import Activation, resolve
from isolayer.layers.dense import Dense
from isolayer.layers.options import check_count
from isolayer.spec import Layer, SpecError, Tensor, child, static


class MLP(Layer):
    """Dense layers through each of `sizes`, with `activation` after all but the last.

    >>> lower(layers.MLP([4, 16, 2]), "numpy")(np.ones((5, 4))).shape
    (5, 2)
    """

    sizes: Sequence[int] = static()
    activation: Activation = static(default="relu")

    def __post_init__(self) -> None:
        if not isinstance(self.sizes, list | tuple) or len(self.sizes) < 2:
            raise SpecError(
                f"field 'sizes' is {self.sizes!r}. List the input's size, any hidden ones and "
                "the output's, as in MLP([784, 256, 10])."
            )
        for size in self.sizes:
            check_count("sizes", size)
        resolve(self.activation)

    @child
    def layers(self) -> list[Dense]:
        *hidden, last = itertools.pairwise(self.sizes)
        return [*(Dense(n_in, n_out, self.activation) for n_in, n_out in hidden), Dense(*last)]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x
