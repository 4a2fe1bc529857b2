"""A path around a layer."""

from collections.abc import Callable

from isolayer.spec import Layer, SpecError, Tensor


class Residual(Layer):
    """`x + body(x)`, or `shortcut(x) + body(x)` where the body changes the shape.

    >>> lower(layers.Residual(layers.Dense(1, 1, weight=[[10]])), "numpy")([2])
    array([22.])
    """

    body: Callable[[Tensor], Tensor]
    shortcut: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        for field, layer in (("body", self.body), ("shortcut", self.shortcut or self.body)):
            if not callable(layer) or isinstance(layer, type):
                raise SpecError(
                    f"field {field!r} is {layer!r}. Give one layer, such as Sequential([...])."
                )

    def forward(self, x: Tensor) -> Tensor:
        change = self.body(x)
        return (x if self.shortcut is None else self.shortcut(x)) + change
