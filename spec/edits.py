"""How a layer is made again with changes, and how it keeps those that its fields cannot hold.

An edit runs the constructor again, so that all checks are made and each `@child` sees the new
values. What was changed inside such a child is kept by path, and done again each time that the
child is derived.
"""

import dataclasses
import inspect
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from isolayer.spec import init
from isolayer.spec.errors import SpecError, located
from isolayer.spec.fields import EDITS, Tag
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir.patterns import field_shape
from isolayer.spec.ir.values import MASK_SUFFIX, factors_of, is_literal, items_of, join
from isolayer.spec.layer import Layer
from isolayer.spec.structure import (
    STRUCTURE,
    Tuning,
    constructor_arguments,
    declared_tags,
    derived_names,
    label,
    statics_of,
    structure_of,
    tags_of,
)

Changes: TypeAlias = Mapping[
    str, Any
]  # by attributes, as in "layers.0.bias"; "" is the thing itself
FROZEN, ADAPTER = ":frozen", ":adapter"  # no field's name ends so


class Addition:
    """A change that a layer keeps for itself, because no argument of its constructor holds it."""


@dataclass(frozen=True, eq=False)
class AddedArray(Addition):
    """The initial value of a field that an edit has added."""

    initial: object


class AddedMask(AddedArray):
    """As the change at `NAME_mask`, it gives the weight `NAME` a mask of that name."""


@dataclass(frozen=True)
class Frozen(Addition):
    """At `NAME:frozen` it makes a buffer of that trainable. At `:frozen` it marks the layer."""


@dataclass(frozen=True)
class Adapter(Addition):
    """At `NAME:adapter`, it makes that weight read as `NAME + NAME_a @ NAME_b * scale`."""

    rank: int
    scale: float


class Edits:
    """One layer's additions, and its changes to the children that it derives."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self.added, others = _additions_and_rest(changes)
        self.inside = _by_first_part(others)

    def _by_field(self, kind: type, suffix: str) -> dict[str, Any]:
        return {k.removesuffix(suffix): x for k, x in self.added.items() if isinstance(x, kind)}

    def tuning(self, layer: Layer) -> Tuning:
        frozen = self._by_field(Frozen, FROZEN)
        scales = {name: adapter.scale for name, adapter in self._adapters(layer).items()}
        return Tuning(frozenset(frozen) - {""}, scales, "" in frozen)

    def _adapters(self, layer: Layer) -> dict[str, Adapter]:
        """An adapter leaves with its weight."""
        adapters = self._by_field(Adapter, ADAPTER).items()
        return {name: adapter for name, adapter in adapters if vars(layer)[name] is not None}

    def tags(self, layer: Layer, declared: Mapping[str, Tag | None]) -> dict[str, Tag | None]:
        tags = dict(declared)
        for name in self._by_field(AddedMask, MASK_SUFFIX):
            if weight := declared[name]:
                tags[name] = dataclasses.replace(weight, mask=name + MASK_SUFFIX)
                tags[name + MASK_SUFFIX] = Tag("buffer", weight.shape, bool)
        for name, adapter in self._adapters(layer).items():
            if weight := declared[name]:
                *inputs, n_out = _matrix_shape(layer, name)
                shapes = (*inputs, adapter.rank), (adapter.rank, n_out)
                for factor, shape in zip(factors_of(name), shapes, strict=True):
                    tags[factor] = Tag("trainable", " ".join(map(str, shape)), weight.dtype)
        for name in self._by_field(Frozen, FROZEN):
            if weight := tags.get(name):
                tags[name] = dataclasses.replace(weight, role="buffer")
        return tags

    def complete(self, layer: Layer) -> None:
        """Gives a new layer what its constructor and its `@child` methods have not."""
        members = vars(layer)
        for name, mask in self._by_field(AddedMask, MASK_SUFFIX).items():
            members[name + MASK_SUFFIX] = None if members[name] is None else mask.initial
        for name in self._adapters(layer):
            for factor, usual in zip(factors_of(name), _first_factors(layer, name), strict=True):
                members[factor] = self.added[factor].initial if factor in self.added else usual
                if members[factor] is None:
                    raise SpecError(f"the adapter of {name!r} needs {factor!r}. Give it an array.")
        for name in self.inside:
            if name not in derived_names(layer):  # `__post_init__` has set it
                members[name] = self.applied(name, getattr(layer, name, None))

    def applied(self, name: str, derived: Any) -> Any:
        """What the layer holds under this name, in place of what it has just derived."""
        if name not in self.inside:
            return derived
        try:
            return Editor().changed(derived, self.inside[name], name)
        except SpecError as error:
            raise SpecError(f"an edit inside {name!r} does not fit: {error}") from None


class Editor:
    """Makes changes at exact paths. A layer that it meets twice becomes one new layer."""

    def __init__(self) -> None:
        self._made: dict[Layer, tuple[Changes, Layer]] = {}

    def changed(self, held: Any, changes: Changes, path: str = "") -> Any:
        """The very same object, if nothing in it changes."""
        if "" in changes:
            held, changes = changes[""], {key: x for key, x in changes.items() if key}
            if not changes:
                return held
        if isinstance(held, Layer):
            return self._layer(held, changes, path)
        parts, items = _by_first_part(changes), items_of(held)
        if missing := [key for key in parts if key not in items]:
            raise _gone(join(path, missing[0]))
        new = {k: self.changed(x, parts.get(k, {}), join(path, k)) for k, x in items.items()}
        if all(new[key] is item for key, item in items.items()):
            return held
        if isinstance(held, Mapping):
            return dict(zip(held, new.values(), strict=True))
        return getattr(held, "_make", type(held))(new.values())

    def _layer(self, layer: Layer, changes: Changes, path: str) -> Layer:
        if layer not in self._made:
            self._made[layer] = changes, self._remade(layer, changes, path)
        first, new = self._made[layer]
        for key, value in changes.items():
            if key not in first or not _is_one(first[key], value):
                raise SpecError(
                    f"{path} is now shared, so it cannot keep its own {key}. "
                    "Make this edit before the one that changed that."
                )
        return new

    def _remade(self, layer: Layer, changes: Changes, path: str) -> Layer:
        given, holders = _arguments(layer), structure_of(layer).holders
        additions, others = _additions_and_rest(changes)
        parts = _by_first_part(others)
        new = {
            name: self.changed(value, parts.pop(name, {}), join(path, name))
            for name, value in given.items()
            if name in holders or name in parts
        }
        recorded: dict[str, Any] = {
            k: x for k, x in additions.items() if _takes(layer, k, additions, path)
        }
        for name, inside in parts.items():
            if name in tags_of(layer) and name not in holders:
                raise SpecError(f"{join(path, name)} is no argument of the constructor.")
            if name not in vars(layer):
                raise _gone(join(path, name))
            recorded |= {join(name, key): value for key, value in inside.items()}
        if not recorded and all(value is given[name] for name, value in new.items()):
            return layer
        earlier = vars(layer)[EDITS].changes if EDITS in vars(layer) else {}
        _refuse_unrepeatable(layer, given, earlier, path)
        kept = {key: x for key, x in earlier.items() if not is_within(key, recorded)}
        return _made(layer, given | new, kept | recorded)


def is_within(path: str, places: Mapping[str, object]) -> bool:
    """Whether a path is one of these, or lies inside one."""
    while path and path not in places:
        path = path.rpartition(".")[0]
    return bool(path)


def _additions_and_rest(changes: Changes) -> tuple[dict[str, Any], dict[str, Any]]:
    own = {k: x for k, x in changes.items() if isinstance(x, Addition) and "." not in k}
    return own, {k: x for k, x in changes.items() if k not in own}


def _by_first_part(changes: Changes) -> dict[str, dict[str, Any]]:
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, value in changes.items():
        first, _, rest = path.partition(".")
        parts[first][rest] = value
    return dict(parts)


def _is_one(first: object, second: object) -> bool:
    if isinstance(first, AddedArray) and isinstance(second, AddedArray):
        return _is_same(first.initial, second.initial)
    if isinstance(first, Addition) and isinstance(second, Addition):
        return first == second
    return first is second


def _gone(path: str) -> SpecError:
    return SpecError(
        f"{path} was edited earlier, and no longer exists. Make this edit before that one."
    )


def _takes(layer: Layer, key: str, additions: Mapping[str, Addition], path: str) -> bool:
    """Checks one of a layer's new additions. False for a mask, if the weight has its own."""
    addition, earlier = additions[key], vars(layer)[EDITS].added if EDITS in vars(layer) else {}
    if key == FROZEN or key in earlier:
        return True
    is_mask = isinstance(addition, AddedMask)
    name = key.removesuffix(MASK_SUFFIX) if is_mask else key.partition(":")[0]
    adapted = (k.removesuffix(ADAPTER) for k in (*earlier, *additions) if k.endswith(ADAPTER))
    if not (is_mask or key.endswith(ADAPTER)) and any(name in factors_of(x) for x in adapted):
        return True
    weight = declared_tags(layer).get(name)
    if weight is None or weight.role != "trainable" or type(addition) is AddedArray:
        raise _gone(join(path, name))
    if is_mask and weight.mask:
        return False
    what, needed = ("mask", (key,)) if is_mask else ("adapter", factors_of(name))
    for new in () if isinstance(addition, Frozen) else needed:
        if new in vars(layer) or hasattr(type(layer), new):
            raise SpecError(
                f"{label(layer, path)} already uses the name {new!r}, which the {what} of {name!r} "
                f"needs. Rename that, or leave {join(path, name)} out with only=."
            )
    return True


def _matrix_shape(layer: Layer, name: str) -> tuple[int, ...]:
    tag = declared_tags(layer)[name]
    try:
        shape = field_shape(tag.shape, statics_of(layer)) if tag else ()
    except SpecError as error:
        raise SpecError(f"field {name!r}: {error}") from None
    if len(shape) < 2:
        raise SpecError(f"{name!r} has an adapter, and is no longer a matrix. Adapt it afterwards.")
    return shape


def _first_factors(layer: Layer, name: str) -> tuple[Initializer, Initializer]:
    """Their product is 0. The first starts as `nn.Linear` does, and keeps a padding row at 0."""
    limit = max(math.prod(_matrix_shape(layer, name)[:-1]), 1) ** -0.5
    padding = getattr(vars(layer)[name], "zero_row", None)
    return init.uniform(-limit, limit).with_zero_row(padding), init.zeros


def _arguments(layer: Any) -> dict[str, Any]:
    """With the layer's own copy of each array, since the caller may have written into theirs."""
    arrays = structure_of(layer).arrays.items()
    own = {name: x.initial for name, x in arrays if not isinstance(x.initial, Initializer)}
    given = constructor_arguments(layer)
    return {name: own.get(name, value) for name, value in given.items() if name != EDITS}


def _made(like: Layer, arguments: Mapping[str, Any], changes: Changes) -> Layer:
    layer = type(like)(**arguments, **({EDITS: Edits(changes)} if changes else {}))
    origin = structure_of(like).origin
    vars(layer)[STRUCTURE] = dataclasses.replace(structure_of(layer), origin=origin)
    return layer


def _refuse_unrepeatable(layer: Layer, given: Changes, changes: Changes, path: str) -> None:
    """Or else an edit would change more than it was asked to."""
    if lost := [name for name in inspect.signature(type(layer)).parameters if name not in given]:
        problem = f"it does not keep its argument {lost[0]!r}. Make that a field"
    elif other := _difference(layer, _made(layer, given, changes), set()):
        problem = (
            f"the same fields then give another {other!r}. Let __post_init__ change no field, "
            "and in a @child draw with an initialiser or from a fixed seed"
        )
    else:
        return
    problem = f"an edit makes this layer again, but {problem}."
    raise located(label(layer, path), problem, ("made at", structure_of(layer).origin))


def _difference(first: Layer, second: Layer, seen: set[Layer]) -> str | None:
    """The path of an array, a plain value or a child in which two layers differ."""
    if first is second or first in seen:
        return None
    seen.add(first)
    ours, theirs = structure_of(first), structure_of(second)
    for name, value in ours.statics.items():
        if is_literal(value) and repr(value) != repr(theirs.statics.get(name)):
            return name
    for name, field in ours.arrays.items():
        if name not in theirs.arrays or not _is_same(field.initial, theirs.arrays[name].initial):
            return name
    for name, member in ours.children.items():
        if type(theirs.children.get(name)) is not type(member):
            return name
        if inner := _difference(member, theirs.children[name], seen):
            return join(name, inner)
    return next((name for name in theirs.children if name not in ours.children), None)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Initializer) or isinstance(second, Initializer):
        return repr(first) == repr(second)
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)
