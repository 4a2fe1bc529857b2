"""Chooses and names the statics of one class, from the numbers in its layers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.syntax import is_name
from isolayer.importers.tidying import DEFAULTS
from isolayer.importers.tree import Unit

# By the kind of number, what the name of an attribute that holds it would have in it.
_WORDS = {
    "size": r"^(?!.*(layer|kernel))(.*(size|dim|num|chan|features|heads|width|embed|len)|[nd]_)",
    "depth": "layer|depth|blocks",
}
_SMALL = 8  # Equal numbers below this may well mean different things.


class New(NamedTuple):
    """A call of a class. An argument is a number, or a layer in one of these forms."""

    name: str
    arguments: tuple[tuple[str, Any], ...]


@dataclass
class Family:
    name: str
    units: list[Unit]
    taken: set[str]
    config: object  # the top module's, if it has one
    statics: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # each unit's value
    defaults: dict[str, Any] = field(default_factory=dict)
    given: dict[str, list[Any]] = field(default_factory=dict)  # the layers that it is handed
    by_author: set[str] = field(default_factory=set)
    counts: set[str] = field(default_factory=set)
    has_fixed_depth: bool = False  # of the list at hand, since the code picks its entries
    _sizes: set[str] = field(default_factory=set)

    def _attribute(self, values: Sequence[Any], hint: str, is_own: bool = False) -> str | None:
        """What the modules call these numbers."""
        holders: list[list[Any]] = [[unit.module for unit in self.units]]
        if not is_own or max(values) >= _SMALL:
            holders.append([getattr(unit.module, "config", self.config) for unit in self.units])
        for own in holders:
            found = [{k: _one(x) for k, x in getattr(each, "__dict__", {}).items()} for each in own]
            fitting = []
            for name in sorted(found[0], key=lambda name: name != hint):
                same = (
                    type(x.get(name)) is type(n) and x[name] == n
                    for x, n in zip(found, values, strict=True)
                )
                is_rate = type(values[0]) is float and values[0] not in (0, 1)
                is_apt = name == hint or (
                    re.search(_WORDS[hint], name) if hint in _WORDS else is_rate
                )
                if is_name(name) and is_apt and name not in self.statics and all(same):
                    fitting.append(name)
            if fitting:  # Two rates may well be equal by chance.
                return fitting[0] if len(fitting) == 1 or hint in _WORDS else hint
        return None

    def _add(self, wish: str, values: Sequence[Any]) -> str:
        if wish in self.statics:
            wish = re.sub("^(in|out)_", "hidden_", wish)
        name = free_name(wish.strip("_") or "n", {*self.taken, *self.statics})
        self.statics[name] = tuple(values)
        return name

    def size(
        self, values: Sequence[int], wish: str, is_named: bool = False, is_own: bool = False
    ) -> str | None:
        """The static for a size. None if it had better stay a number."""
        is_fixed = len({*values}) == 1
        if is_named and self.statics.get(wish) == tuple(values):
            return wish
        if not is_named:
            own = (name for name in self.statics if name in self._sizes)
            same = next((name for name in own if self.statics[name] == tuple(values)), None)
            if same and max(values) >= (2 if is_own else _SMALL):
                return same
            name = None if max(values) < 2 else self._attribute(values, "size", is_own)
            if name is None and is_fixed and (values[0] < _SMALL or not wish):
                return None
            if name and is_fixed and len(self.units) > 1 and self.units[0].members:
                return self.authors_size(values, name)
            wish = name or wish or "size"
        self._sizes.add(name := self._add(wish, values))
        return name

    def authors_size(self, values: Sequence[int], wish: str) -> str:
        """One with the author's name for it, which the layers above hand down."""
        self._sizes.add(name := self._add(wish, values))
        self.by_author.add(name)
        return name

    def setting(self, values: Sequence[Any], hint: str, is_own: bool = False) -> str | None:
        """The static for any other number, such as a stride."""
        if self.statics.get(hint) == tuple(values):
            return hint
        if len({*map(repr, values)}) > 1:
            name = self._add(self._attribute(values, hint) or hint, values)
            if DEFAULTS.get(hint) in values:
                self.defaults[name] = DEFAULTS[hint]
            return name
        if (
            is_own
            and DEFAULTS.get(hint) != values[0]
            and type(values[0]) is float
            and (wish := self._attribute(values, hint))
        ):
            self.defaults[name := self._add(wish, values)] = values[0]
            return name
        return None

    def count(self, values: Sequence[int]) -> str | None:
        """The static for the length of a list."""
        name = None if self.has_fixed_depth else self._attribute(values, "depth")
        if not name and len({*values}) == 1:
            return None
        self.counts.add(name := self._add(name or "depth", values))
        return name

    def is_size(self, name: str) -> bool:
        return name in self._sizes

    def new(self, unit: Unit) -> New:
        at = self.units.index(unit)
        return New(
            self.name, tuple((name, values[at]) for name, values in self.parameters().items())
        )

    def parameters(self) -> dict[str, Sequence[Any]]:
        """As PyTorch's layers have them: the inputs' size first, and what has a default last."""
        names = sorted(self.statics, key=lambda name: not name.startswith("in_"))
        own = {name: self.statics[name] for name in names}
        return {**{k: x for k, x in own.items() if k not in self.defaults}, **self.given, **own}


def _one(value: Any) -> object:
    """A size that is the same on each axis."""
    is_ints = type(value) in (tuple, list) and all(type(x) is int for x in value)
    return value[0] if is_ints and len({*value}) == 1 else value
