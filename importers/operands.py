"""One use of a PyTorch operator, as its translation sees it."""

from dataclasses import dataclass
from typing import Any

import torch


class UntranslatableError(Exception):
    """The operator has a translation, but not for these arguments."""


@dataclass(frozen=True, eq=False)
class Array:
    """A tensor of the captured graph. Its shape is PyTorch's, in numbers and SymPy's symbols."""

    node: torch.fx.Node
    shape: tuple[Any, ...]
    dtype: torch.dtype
    is_last: bool = False  # the spec holds it with axis 1 moved to the end

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Use:
    """Its attributes are the operator's arguments, of which the first tensor is `x`.

    A translation may change them and add more. It gives a Python expression over their names.
    """

    def __init__(self, arguments: dict[str, Any], results: list[Any], used: set[int]) -> None:
        vars(self).update(arguments)
        self.results, self.used = results, used  # the indices of the results that something reads
        self.result = results[0]
        self.last: set[str] = set()  # the arguments that it takes with the channels last
        self.gives_last = False
        self.fixed: list[Any] = []  # the sizes that our op needs as numbers
        self.gives: list[int] | None = None  # the results in its tuple, if those are not all

    def __getattr__(self, name: str) -> Any:
        return None  # an argument that this overload lacks

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def with_channels_last(self, *names: str) -> None:
        self.last, self.gives_last = {*names}, True

    def as_it_is(self, name: str = "x") -> None:
        """For an operator that works in either layout, once `axis` has placed its axes."""
        given = getattr(self, name)
        if any(x.is_last for x in (given if isinstance(given, list) else [given])):
            self.with_channels_last(name)

    def axis(self, dim: int, ndim: int) -> int:
        return last_axis(dim % ndim, ndim) if self.gives_last else dim

    def spread(self, name: str) -> range:
        """Gives each entry of a list a name of its own, such as `indices_0`."""
        entries = getattr(self, name)
        vars(self).update({f"{name}_{at}": x for at, x in enumerate(entries)})
        return range(len(entries))

    def only(self, *indices: int) -> None:
        if unknown := self.used - {*indices}:
            raise UntranslatableError(f"its result {min(unknown)} is used")
        self.gives = [*indices]


def last_axis(dim: int, ndim: int) -> int:
    """Where one of PyTorch's axes stands once the channels are last."""
    return ndim - 1 if dim == 1 else max(dim - 1, 0)
