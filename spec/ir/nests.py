"""Nests: tuples, lists, dicts and named tuples, one inside another, with arrays as their leaves."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from isolayer.spec.ir.tuples import is_named_tuple


@dataclass(frozen=True)
class Nest:
    """The containers around some leaves, without the leaves."""

    kind: type | None = None  # None for a leaf; else tuple, list, dict, NoneType or a named tuple
    members: tuple[Nest, ...] = ()
    keys: tuple[Any, ...] = ()  # of a dict

    @property
    def is_leaf(self) -> bool:
        return self.kind is None

    def containers(self) -> Iterator[Nest]:
        """This one, unless it is a leaf, and all inside it."""
        if not self.is_leaf:
            yield self
        for member in self.members:
            yield from member.containers()

    def paths(self) -> list[str]:
        """For each leaf, the keys, field names and indices that lead to it, with dots between."""
        if self.is_leaf:
            return [""]
        labels = getattr(self.kind, "_fields", self.keys or range(len(self.members)))
        return [
            f"{label}" if member.is_leaf else f"{label}.{path}"
            for label, member in zip(labels, self.members, strict=True)
            for path in member.paths()
        ]

    def subscripts(self) -> list[tuple[Any, ...]]:
        """For each leaf, the keys and indices that lead to it."""
        if self.is_leaf:
            return [()]
        pairs = zip(self.keys or range(len(self.members)), self.members, strict=True)
        return [(key, *rest) for key, member in pairs for rest in member.subscripts()]

    def picked_from(self, value: Any) -> list[Any]:
        """What stands in the places of the leaves, in any containers that have those places."""
        return [functools.reduce(operator.getitem, keys, value) for keys in self.subscripts()]

    def filled(self, leaves: Iterable[Any]) -> Any:
        """The containers again, around these leaves."""
        return self._filled(iter(leaves))

    def _filled(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        members = [member._filled(leaves) for member in self.members]
        if self.kind is type(None):
            return None
        if self.kind is dict:
            return dict(zip(self.keys, members, strict=True))
        return self.kind(members) if self.kind in (tuple, list) else self.kind(*members)

    def leaves_of(self, value: Any) -> list[Any] | None:
        """In this nest's order, or None for other containers. A dict's order does not count."""
        if self.kind is None:
            return [value]
        if _kind(value) is not self.kind or len(value or ()) != len(self.members):
            return None
        if self.kind is dict and value.keys() != set(self.keys):
            return None
        members = [value[key] for key in self.keys] if self.kind is dict else value or ()
        found = [nest.leaves_of(x) for nest, x in zip(self.members, members, strict=True)]
        return None if any(x is None for x in found) else [y for x in found for y in x or ()]


def _kind(value: Any) -> type | None:
    if value is None or is_named_tuple(value):
        return type(value)
    if isinstance(value, Mapping):
        return dict
    return next((kind for kind in (tuple, list) if isinstance(value, kind)), None)


def flatten(value: Any, is_leaf: Callable[[Any], bool] = lambda x: False) -> tuple[list[Any], Nest]:
    kind = _kind(value)
    if kind is None or is_leaf(value):
        return [value], Nest()
    parts = [flatten(x, is_leaf) for x in (value.values() if kind is dict else value or ())]
    nest = Nest(kind, tuple(nest for _, nest in parts), tuple(value) if kind is dict else ())
    return [leaf for leaves, _ in parts for leaf in leaves], nest
