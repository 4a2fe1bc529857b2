"""Between a method's arguments, which may be nests, and its parameters, which are their leaves."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.entries import has_containers_of, other_containers
from isolayer.spec.ir.nests import Nest

if TYPE_CHECKING:
    from isolayer.spec.methods import Parameter


class Argument(NamedTuple):
    name: str
    nest: Nest
    leaves: tuple[Parameter, ...]

    @property
    def is_a_choice(self) -> bool:
        """Whether a method is traced twice for it: it is a flag, or may be None."""
        return self.leaves[0].optional or self.leaves[0].is_flag


def arguments_of(parameters: Sequence[Parameter]) -> list[Argument]:
    groups = itertools.groupby(parameters, lambda parameter: parameter.argument)
    found = ((name, tuple(leaves)) for name, leaves in groups)
    return [Argument(name, leaves[0].nest, leaves) for name, leaves in found]


def nested(parameters: Sequence[Parameter], leaves: Mapping[str, Any]) -> dict[str, Any]:
    """By argument, from values by path. An argument is None if its leaves are."""
    arguments = {}
    for name, nest, own in arguments_of(parameters):
        given = [leaves[parameter.name] for parameter in own]
        arguments[name] = None if all(x is None for x in given) else nest.filled(given)
    return arguments


def flattened(parameters: Sequence[Parameter], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """By path, from values by argument. Raises SpecError for other containers than declared."""
    leaves: dict[str, Any] = {}
    for name, nest, own in arguments_of(parameters):
        given = arguments[name]
        if nest.is_leaf or (given is None and own[0].optional):
            leaves |= {parameter.name: given for parameter in own}
        elif has_containers_of(given, declared := nest.filled(str(p.pattern) for p in own)):
            leaves |= dict(zip((p.name for p in own), nest.picked_from(given), strict=True))
        else:
            raise SpecError(other_containers(name, given, declared))
    return leaves


def in_checking_order(parameters: Sequence[Parameter]) -> list[Parameter]:
    """What broadcasts takes its sizes from the other tensors, and a number takes its dtype."""
    return sorted(parameters, key=lambda p: p.is_number or bool(p.pattern and p.pattern.broadcasts))


def absent_from(parameters: Sequence[Parameter], leaves: Mapping[str, Any]) -> frozenset[str]:
    """The optional parameters that are None, and the flags that are false."""
    return frozenset(
        p.name
        for p in parameters
        if (not leaves[p.name] if p.is_flag else p.optional and leaves.get(p.name) is None)
    )


def has_only_tensors(parameters: Sequence[Parameter]) -> bool:
    """With no flag, and none in a nest."""
    return all(parameter.nest.is_leaf and not parameter.is_flag for parameter in parameters)
