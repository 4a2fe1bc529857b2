"""Headroom for the few numbers of a layer that 16 bits cannot hold."""

from isolayer.spec import Tensor, ops


def wide(x: Tensor | float) -> Tensor:
    """In float32, or in the model's float if that is wider."""
    return ops.astype(x, (ops.zeros(()) + ops.zeros((), "float32")).dtype)
