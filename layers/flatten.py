"""From images to vectors."""

from isolayer.spec import Layer, Tensor, ops, shaped


class Flatten(Layer):
    """Joins every axis but the first into one.

    >>> lower(layers.Flatten(), "numpy")(np.ones((5, 2, 3))).shape
    (5, 6)
    """

    @shaped("batch ...")
    def forward(self, x: Tensor) -> Tensor:
        return ops.reshape(x, (x.shape[0], -1))
