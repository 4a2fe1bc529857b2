"""Finds twins: layers of one tree that differ only in the values of their arrays."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from types import FunctionType

from isolayer.spec.fields import EDITS
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Method
from isolayer.spec.structure import (
    STRUCTURE,
    evaluating_layers,
    methods_of,
    statics_of,
    structure_of,
)
from isolayer.spec.tracing.identity import IdentityCheck, parts_of

_PLAIN = (type(None), bool, int, float, str)
_DEEPEST = 8  # below this, a value equals only itself


def find_twins(layers: Iterable[Layer]) -> dict[Layer, int]:
    """A number for each layer, which its twins share. `layers` has parents first.

    A layer with a shared descendant gets none, since its code names that one's other place.
    """
    children = {layer: [*structure_of(layer).children.values()] for layer in layers}
    uses = Counter(child for group in children.values() for child in group)
    numbers: dict[Hashable, int] = {}
    twins: dict[Layer, int] = {}
    identity, evaluating = IdentityCheck(), evaluating_layers(next(iter(children)))
    for layer in reversed(children):
        if all(uses[child] == 1 and child in twins for child in children[layer]):
            # With its place, since a function may have captured either of two equal children.
            known = {id(child): (at, twins[child]) for at, child in enumerate(children[layer])}
            key = _layer_key(layer, known, identity), layer in evaluating
            twins[layer] = numbers.setdefault(key, len(numbers))
    return twins


def _layer_key(layer: Layer, children: Mapping[int, Hashable], identity: IdentityCheck) -> Hashable:
    if identity.could_tell(type(layer)):
        return id(layer)
    arrays, tuning = structure_of(layer).arrays, structure_of(layer).tuning
    entries: list[object] = [type(layer), _declared_shapes(layer), tuning.frozen]
    entries += tuning.scales.items()
    for name, value in vars(layer).items():
        if name in arrays:
            is_drawn = dataclasses.is_dataclass(arrays[name].initial)
            entries.append((name, arrays[name].shape, repr(value) if is_drawn else None))
        elif name not in (STRUCTURE, EDITS):
            entries.append((name, _key(value, children, 0)))
            if _could_tell(value, children, identity):
                return id(layer)
    return tuple(entries)


def _could_tell(value: object, children: Mapping[int, Hashable], identity: IdentityCheck) -> bool:
    if type(value) in _PLAIN or id(value) in children:
        return False
    if isinstance(value, list | tuple) and any(id(item) in children for item in value):
        return any(_could_tell(item, children, identity) for item in value)
    if isinstance(value, dict) and any(id(item) in children for item in value.values()):
        return any(_could_tell(item, children, identity) for item in value.values())
    return identity.could_tell(value)


@functools.lru_cache(256)
def _computes_shapes(cls: type) -> bool:
    own = (base for base in cls.__mro__ if base not in Layer.__mro__)
    members = [member for base in own for member in vars(base).values()]
    shapes = (x for member in members if isinstance(member, Method) for x in member.shapes or ())
    return any(isinstance(member, property) for member in members) or any(map(callable, shapes))


def _declared_shapes(layer: Layer) -> Hashable:
    """A shape string may come from a property or a function, which sees given arrays."""
    if not _computes_shapes(type(layer)):
        return None
    methods = (method for method in methods_of(layer).values() if method.shapes is not None)
    try:
        return tuple(method.parameters(layer, statics_of(layer)) for method in methods)
    except Exception:  # tracing meets it again, and says where
        return id(layer)


def _key(value: object, children: Mapping[int, Hashable], depth: int) -> Hashable:
    if type(value) in _PLAIN:
        return repr(value)
    if id(value) in children:
        return "child", children[id(value)]
    parts = parts_of(value) if depth < _DEEPEST else None
    if parts is None:
        return id(value)
    identity = (value.__code__, id(value.__globals__)) if isinstance(value, FunctionType) else None
    return id(type(value)), identity, *(_key(part, children, depth + 1) for part in parts)
