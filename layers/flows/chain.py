"""Bijectors in a row."""

from collections.abc import Sequence
from typing import Any

from isolayer.layers.flows.context import context_size, if_wanted, require_context
from isolayer.spec import Layer, SpecError, Tensor, shaped


def check_bijector(field: str, bijector: Any) -> None:
    if not (isinstance(bijector, Layer) and hasattr(bijector, "inverse")):
        raise SpecError(
            f"field {field!r} holds {bijector!r}. Give a layer whose `forward` and `inverse` each "
            "return the result and its log-determinant; Chain([...]) joins several."
        )


class Chained(Layer):
    """The methods of a layer that has `bijectors` and `n_context`."""

    @shaped("... n", "... n_context")
    def forward(self: Any, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._through(self.bijectors, "forward", x, context)

    @shaped("... n", "... n_context")
    def inverse(self: Any, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._through(self.bijectors[::-1], "inverse", y, context)

    def _through(
        self: Any, bijectors: Sequence[Any], method: str, x: Tensor, context: Tensor | None
    ) -> tuple[Tensor, Any]:
        require_context(self.n_context, context)
        total = None
        for bijector in bijectors:
            x, log_det = getattr(bijector, method)(x, *if_wanted(bijector, context))
            total = log_det if total is None else total + log_det
        return x, total


class Chain(Chained):
    """Applies each bijector in turn. Those that have an `n_context` get the context."""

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
