"""From a member's attribute to its path, for specs and live models alike.

A `Structure` and a `Manifest` list members by attribute, such as `layers.0`. Each path comes
from `renamed`.
"""

from collections.abc import Iterable
from typing import TypeAlias

from isolayer.spec.ir.values import join

Pairs: TypeAlias = tuple[tuple[str, str], ...]  # a layer's `path_names` or `path_aliases`


def renamed(names: Pairs, member: str) -> str:
    """The path from a layer to an attribute, or to something inside one."""
    if not names:
        return member
    attribute, _, rest = member.partition(".")
    return join(dict(names).get(attribute, attribute), rest)


def member_named(names: Pairs, children: Iterable[str], part: str) -> str:
    """The member that the first part of a path stands for."""
    for attribute, name in names:
        entry = f"{attribute}.{part}"
        if name == part:
            return attribute
        if not name and any(f"{child}.".startswith(f"{entry}.") for child in children):
            return entry
    return part
