"""Runs a top-k layer and the layer after it as one, unless someone could tell the difference."""

from collections.abc import Callable
from typing import Any, TypeAlias

_Child: TypeAlias = tuple[Any, type]  # and the class that it was made with


def after_top_k(
    x: Any,
    first: _Child,
    second: _Child,
    fused: str,
    rank: int | None = None,
    is_watched: Callable[[Any], bool] = lambda module: False,
) -> Any:
    """A child that has been swapped, patched or hooked is called as usual."""
    (select, _), (multiply, _) = first, second
    for module, made_as in (first, second):
        is_changed = type(module) is not made_as or "forward" in vars(module)
        if is_changed or module._manifest.kernels == "off" or is_watched(module):
            return multiply(select(x))
    if rank is not None and len(x.shape) != rank:
        return multiply(select(x))
    return getattr(multiply, fused)(x)
