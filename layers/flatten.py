"""From images to vectors."""

from isolayer.spec import Layer, Tensor, ops, shaped


class Flatten(Layer):
    """Joins every axis but the first into one."""

    @shaped("batch ...")
    def forward(self, x: Tensor) -> Tensor:
        return ops.reshape(x, (x.shape[0], -1))
