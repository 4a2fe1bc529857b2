"""Layers in a row."""

from collections.abc import Callable, Sequence

from isolayer.spec import Layer, SpecError, Tensor


class Sequential(Layer):
    """Hands each layer's output to the next.

    A plain function, such as `ops.relu`, may stand among the layers.

    >>> lower(layers.Sequential([layers.Dense(4, 2), ops.relu]), "numpy")(np.ones((5, 4))).shape
    (5, 2)
    """

    layers: Sequence[Callable[[Tensor], Tensor]]

    def __post_init__(self) -> None:
        if not isinstance(self.layers, list | tuple):
            raise SpecError("field 'layers' is not a list. Write Sequential([first, second]).")
        for index, layer in enumerate(self.layers):
            if not callable(layer) or isinstance(layer, type):
                raise SpecError(
                    f"field 'layers': entry {index} is {layer!r}. "
                    "Give a layer, such as Dense(4, 8), or a function, such as ops.relu."
                )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x
