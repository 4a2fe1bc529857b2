"""Reads and checks a class's `path_names`."""

import inspect
from collections.abc import Collection, Mapping
from numbers import Number

from isolayer.spec.errors import SpecError
from isolayer.spec.fields import Tag
from isolayer.spec.ir.streams import STREAM
from isolayer.spec.ir.values import MASK_SUFFIX, Pairs, factors_of, items_of


def declared_table(
    layer: object, fields: Collection[str], name: str, example: str
) -> Mapping[str, str]:
    """Empty if the class has a field or a method of that name, as released programs may."""
    table = getattr(type(layer), name, None)
    if table is None or name in fields or callable(table):
        return {}
    if hasattr(inspect.getattr_static(type(layer), name), "__get__"):
        return {}
    is_text = isinstance(table, Mapping) and all(
        isinstance(text, str) for pair in table.items() for text in pair
    )
    if not is_text:
        raise SpecError(f"{name} is {table!r}. Give a dict of strings, such as {example}.")
    return table


def checked_names(
    layer: object,
    declared: Collection[str],
    tags: Mapping[str, Tag | None],
    children: Collection[str],
) -> Pairs:
    """`declared` has the class's fields, `tags` also those that edits have added."""
    table = declared_table(layer, declared, "path_names", '{"layers": "", "_0": "0"}')
    if not table:
        return ()
    held = {name: vars(layer).get(name) for name in (*tags, *children)}
    # An optional child may be None, and a function may stand in for one.
    members = [name for name in held if tags.get(name) or not isinstance(held[name], Number | str)]
    names = {}
    for attribute, name in table.items():
        if attribute not in members:
            raise SpecError(
                f"path_names has the key {attribute!r}, which is neither an array nor a child. "
                + (f"Choose among: {', '.join(members)}." if members else "Remove it.")
            )
        is_container = isinstance(held[attribute], list | tuple | Mapping | None)
        _check_name(attribute, name, is_container and not tags.get(attribute))
        if name != attribute:
            names[attribute] = name
            added = (attribute + MASK_SUFFIX, *factors_of(attribute))
            for field, own in zip(added, (name + MASK_SUFFIX, *factors_of(name)), strict=True):
                if field in tags and field not in declared:
                    names[field] = own
    with_paths = [name for name in members if tags.get(name) or name in children or name in names]
    _refuse_collisions(names, {name: held[name] for name in with_paths})
    return tuple(names.items())


def _check_name(attribute: str, name: str, is_container: bool) -> None:
    if "." in name:
        raise SpecError(
            f"path_names calls {attribute!r} {name!r}. A name is one part of a dotted path, so "
            "leave out the dots, or nest a layer."
        )
    if not (name or is_container):
        raise SpecError(
            f'path_names calls {attribute!r} "", which is only for a list or dict of layers. '
            "Give it a name."
        )


def _refuse_collisions(names: Mapping[str, str], held: Mapping[str, object]) -> None:
    owners: dict[str, str] = {}
    for attribute, value in held.items():
        name = names.get(attribute, attribute)
        parts = {name: attribute} if name else {k: f"{attribute}.{k}" for k in items_of(value)}
        for part, member in parts.items():
            if (other := owners.setdefault(part, member)) != member:
                problem = f"both {other!r} and {member!r} the path {part!r}"
            elif part != attribute and names.get(part):  # on PyTorch both would be attributes
                problem = f"{member!r} the path {part!r}, which is another member's attribute"
            elif part != member and (part == STREAM or part.startswith("_constant_")):
                problem = f"{member!r} the path {part!r}, for which models have their own use"
            else:
                continue
            raise SpecError(f"path_names gives {problem}. Rename one.")
