"""Bijectors in a row."""

from collections.abc import Sequence
from typing import Any

from isolayer.layers.flows.context import context_size, require_context
from isolayer.spec import Layer, SpecError, Tensor, ops, shaped


def check_bijector(field: str, bijector: object) -> None:
    if not (isinstance(bijector, Layer) and hasattr(bijector, "inverse")):
        raise SpecError(
            f"field {field!r} holds {bijector!r}. Give a layer whose `forward` and `inverse` each "
            "return the result and its log-determinant; Chain([...]) joins several."
        )


def applied(
    bijector: object, method: str, x: Tensor, context: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Checks what a bijector returns: a log-determinant summed over the batch would broadcast."""
    arguments = (x, context) if context_size(bijector) else (x,)
    found = getattr(bijector, method)(*arguments)
    problem = (
        f"{type(bijector).__name__}.{method} must return the result, [..., n], and a "
        "log-determinant for each row, [...]. Use ops.sum(log_slopes, -1), or for a constant "
        "ops.full(x.shape[:-1], value)."
    )
    is_pair = isinstance(found, tuple | list) and len(found) == 2
    if not is_pair or not all(isinstance(each, Tensor) for each in found):
        raise SpecError(problem)
    fits = found[1].ndim == x.ndim - 1
    if fits is False:
        raise SpecError(problem)
    ops.require(fits, problem)  # at the call, if it depends on the number of leading axes
    return found[0], found[1]


class Chained(Layer):
    """The methods of a layer that has `bijectors` and `n_context`."""

    @shaped("... n", "... n_context")
    def forward(self: Any, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._through(self.bijectors, "forward", x, context)

    @shaped("... n", "... n_context")
    def inverse(self: Any, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._through(self.bijectors[::-1], "inverse", y, context)

    def _through(
        self: Any, bijectors: Sequence[Layer], method: str, x: Tensor, context: Tensor | None
    ) -> tuple[Tensor, Any]:
        require_context(self.n_context, context)
        total = None
        for bijector in bijectors:
            x, log_det = applied(bijector, method, x, context)
            total = log_det if total is None else total + log_det
        return x, total


class Chain(Chained):
    """Applies each bijector in turn. Those that have an `n_context` get the context.

    >>> y, log_det = lower(layers.Chain([layers.Scale(2), layers.Reverse()]), "numpy")([1, 2])
    >>> y, log_det.round(3).item()
    (array([4., 2.]), 1.386)
    """

    bijectors: Sequence[Layer]

    def __post_init__(self) -> None:
        if not isinstance(self.bijectors, list | tuple) or not self.bijectors:
            raise SpecError("field 'bijectors' lists none. Write Chain([first, second]).")
        for bijector in self.bijectors:
            check_bijector("bijectors", bijector)
        for name in ("n", "n_context"):
            if len(sizes := self._sizes(name)) > 1:
                raise SpecError(f"its bijectors have {name} = {sorted(sizes)}. Give them the same.")

    def _sizes(self, name: str) -> set[int]:
        return {size for each in self.bijectors if (size := getattr(each, name, None))}

    @property
    def n(self) -> int | None:
        return max(self._sizes("n"), default=None)

    @property
    def n_context(self) -> int:
        return max(map(context_size, self.bijectors))
