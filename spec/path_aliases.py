"""Follows a path through a spec, and checks a class's `path_aliases` by that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.values import Pairs, items_of, join, renamed
from isolayer.spec.path_names import declared_table
from isolayer.spec.structure import (
    STRUCTURE,
    declared_tags,
    derived_names,
    structure_of,
    tags_of,
)

if TYPE_CHECKING:
    from isolayer.spec.layer import Layer


class Found(NamedTuple):
    """How far a path leads."""

    owner: Layer  # the last layer on the way
    member: str  # by attribute, from there
    held: Any
    walked: str
    options: list[str] | None = None  # if it ends too early, the parts that could come next

    @property
    def is_array(self) -> bool:
        return bool(tags_of(self.owner).get(self.member))


def follow(root: Layer, path: str) -> Found:
    found, parts = Found(root, "", root, ""), path.split(".")
    while parts:
        owner, member, held, walked, _ = found
        part = parts[0]
        if STRUCTURE in getattr(held, "__dict__", ()):
            if target := dict(structure_of(held).path_aliases).get(".".join(parts)):
                parts = target.split(".")
                continue
            owner, members = held, _members(held)
        elif found.is_array:
            members = {}
        elif isinstance(held, list | tuple) and part.isdecimal() and int(part) < len(held):
            # Without a pass over a long list.
            members = {str(int(part)): (join(member, part), held[int(part)])}
        else:
            items = {part: held[part]} if isinstance(held, Mapping) and part in held else None
            members = {k: (join(member, k), x) for k, x in (items or items_of(held)).items()}
        if part not in members:
            return found._replace(options=[*members])
        found = Found(owner, *members[part], join(walked, parts.pop(0)))
    return found


def _members(layer: Layer) -> dict[str, tuple[str, Any]]:
    """By the first part of a path. A list or dict that has none goes by its attribute."""
    structure = structure_of(layer)
    attributes = [*tags_of(layer), *derived_names(layer), *structure.holders]
    names = dict(structure.path_names)
    members = {name: (name, vars(layer).get(name)) for name in attributes if not names.get(name)}
    for attribute in names:
        held = vars(layer).get(attribute)
        inside = {"": held} if names[attribute] else items_of(held)
        for key, item in inside.items():
            member = join(attribute, key)
            members[renamed(structure.path_names, member)] = member, item
    return members


def checked_aliases(layer: Layer) -> Pairs:
    """Without those of an optional array that is left out."""
    example = '{"head.weight": "embedding.weight"}'
    table = declared_table(layer, declared_tags(layer), "path_aliases", example)
    aliases = []
    for alias, path in table.items():
        target, taken = follow(layer, path), follow(layer, alias)
        if target.options is not None or not target.is_array:
            known = ", ".join(join(target.walked, part) for part in target.options or ())
            raise SpecError(
                f"path_aliases takes {alias!r} to {path!r}, which is no array. Give the path of "
                f"one from this layer.{f' There are: {known}.' * bool(known)}"
            )
        if not all(alias.split(".")):
            raise SpecError(f"path_aliases has the key {alias!r}. Give a path, as in {example}.")
        if outer := [other for other in table if alias.startswith(f"{other}.")]:
            raise SpecError(
                f"path_aliases has {alias!r}, which lies inside the array {outer[0]!r}. Rename one."
            )
        is_repeat = taken.options is None and taken[:2] == target[:2] and taken.walked != alias
        is_free = taken.held is None or (taken.options is not None and not taken.is_array)
        if not (is_free or is_repeat):
            raise SpecError(
                f"path_aliases has the key {alias!r}, but {taken.walked!r} is already part of this "
                "layer. An alias is only a further path: remove that member, or the alias."
            )
        if target.held is not None and not is_repeat:
            aliases.append((alias, target.walked))
    return tuple(aliases)
