"""Finds twins: layers of one tree that differ only in the values of their arrays."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from types import FunctionType, SimpleNamespace

from isolayer.spec.layer import Layer
from isolayer.spec.methods import Method
from isolayer.spec.structure import STRUCTURE, methods_of, statics_of, structure_of

_DEEPEST = 8  # below this, a value equals only itself


def find_twins(layers: Iterable[Layer]) -> dict[Layer, int]:
    """A number for each layer, which its twins share. `layers` has parents first.

    A layer with a shared descendant gets none, since its code names that one's other place.
    """
    children = {layer: [*structure_of(layer).children.values()] for layer in layers}
    uses = Counter(child for group in children.values() for child in group)
    numbers: dict[Hashable, int] = {}
    twins: dict[Layer, int] = {}
    for layer in reversed(children):
        if all(uses[child] == 1 and child in twins for child in children[layer]):
            # With its place, since a function may have captured either of two equal children.
            known = {id(child): (at, twins[child]) for at, child in enumerate(children[layer])}
            twins[layer] = numbers.setdefault(_layer_key(layer, known), len(numbers))
    return twins


def _layer_key(layer: Layer, children: Mapping[int, Hashable]) -> Hashable:
    if _caches_by_instance(type(layer)) or _may_look_itself_up(type(layer)):
        return id(layer)
    arrays = structure_of(layer).arrays
    entries: list[object] = [type(layer), _declared_shapes(layer)]
    for name, value in vars(layer).items():
        if name in arrays:
            is_drawn = dataclasses.is_dataclass(arrays[name].initial)
            entries.append((name, arrays[name].shape, repr(value) if is_drawn else None))
        elif name != STRUCTURE:
            entries.append((name, _key(value, children, 0)))
    return tuple(entries)


@functools.lru_cache(256)
def _caches_by_instance(cls: type) -> bool:
    """`functools.cache` keeps a result for each layer, where no attribute shows it."""
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return any(hasattr(getattr(member, "fget", member), "cache_info") for member in members)


@functools.lru_cache(256)
def _has_properties(cls: type) -> bool:
    own = (base for base in cls.__mro__ if base not in Layer.__mro__)
    return any(isinstance(member, property) for base in own for member in vars(base).values())


@functools.lru_cache(256)
def _may_look_itself_up(cls: type) -> bool:
    """Whether a user's method names `id` or an outer dict, which may tell layers apart."""
    own = (base for base in cls.__mro__ if not base.__module__.startswith("isolayer."))
    for member in (member for base in own for member in vars(base).values()):
        function = member.function if isinstance(member, Method) else member
        if not isinstance(function, FunctionType) or function.__name__.startswith("__"):
            continue
        names = function.__code__.co_names
        outer = [*map(function.__globals__.get, names), *(_parts(function) or ())][:-3]
        if "id" in names or any(isinstance(each, Mapping) for each in outer):
            return True
    return False


def _declared_shapes(layer: Layer) -> Hashable:
    """A shape string may name a property, which sees the values of given arrays."""
    if not _has_properties(type(layer)):
        return None
    methods = (method for method in methods_of(layer).values() if method.shapes is not None)
    try:
        return tuple(method.parameters(statics_of(layer)) for method in methods)
    except Exception:  # tracing meets it again, and says where
        return id(layer)


def _key(value: object, children: Mapping[int, Hashable], depth: int) -> Hashable:
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if id(value) in children:
        return "child", children[id(value)]
    parts = _parts(value) if depth < _DEEPEST else None
    if parts is None:
        return id(value)
    identity = (value.__code__, id(value.__globals__)) if isinstance(value, FunctionType) else None
    return id(type(value)), identity, *(_key(part, children, depth + 1) for part in parts)


def _parts(value: object) -> Iterable[object] | None:
    """All that a value consists of, or None if that cannot be told."""
    if type(value) in (list, tuple):
        return value  # type: ignore[return-value]
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        try:
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # a variable that has no value yet
            return None
        return *captured, value.__defaults__, value.__kwdefaults__, vars(value)
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
    if is_record and not isinstance(value, Layer | type) and hasattr(value, "__dict__"):
        return [vars(value)]
    return None
