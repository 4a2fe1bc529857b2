"""Walks a native model of any backend: its modules, its arrays, and what users have added to it.

A backend's `runtime.additions(module)` yields, by attributes from that module, each isolayer module
and each undeclared array that it holds. It does not look inside the former.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.edits import find
from isolayer.backends.runtime.setup import (
    Manifest,
    Model,
    Slot,
    Start,
    dtype_name,
    names_in,
    path_in,
)
from isolayer.spec.errors import SpecError, warn_of_model
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array, join, member_named

Additions: TypeAlias = Iterator[tuple[str, Any]]  # modules, and `Added` arrays


@dataclass
class Added:
    """An array that no spec declares. It stands where a `Place` has the array's module."""

    _manifest: Manifest  # of the nearest isolayer module
    array: Any
    is_trainable: bool

    @property
    def slot(self) -> Slot | None:
        """None if a checkpoint has no such dtype."""
        name = dtype_name(getattr(self.array, "dtype", None))
        role: Any = "trainable" if self.is_trainable else "buffer"
        if name in ("float16", "bfloat16", "float32", "float64"):
            return Slot(role, "float")
        if name == "bool" or name.startswith(("int", "uint")):
            return Slot("buffer", "bool" if name == "bool" else "int")
        return None


def find_additions(module: Model, members: Callable[[Any], Iterable[tuple[Any, Any]]]) -> Additions:
    """A module's additions, where arrays change in place. `members` lists what an object holds."""
    entered = {id(module): module}

    def search(path: str, node: Any) -> Additions:
        if isinstance(node, Added) or hasattr(node, "_manifest"):
            yield path, node
        elif id(node) not in entered:
            entered[id(node)] = node
            for key, member in members(node):
                yield from search(join(path, str(key)), member)
            del entered[id(node)]

    for name, member in members(module):
        if name not in module._manifest.slots:
            yield from search(name, member)


def contained(node: object) -> Iterable[tuple[Any, Any]]:
    """The entries of a list, tuple or dict."""
    if isinstance(node, list | tuple):
        return enumerate(node)
    return node.items() if isinstance(node, dict) else ()


def captured(child: object) -> list[Any]:
    """What a plain function holds on to, where no framework looks for arrays."""
    if isinstance(child, functools.partial):
        return [child.func, *child.args, *child.keywords.values(), *captured(child.func)]
    if inspect.ismethod(child):
        return [child.__self__]
    if not hasattr(child, "_manifest") and hasattr(child, "__wrapped__"):  # as by `jax.checkpoint`
        return [child.__wrapped__, *captured(child.__wrapped__)]
    if not inspect.isfunction(child):
        return []
    found = inspect.getclosurevars(child)
    return [*found.nonlocals.values(), *found.globals.values(), *(child.__defaults__ or ())]


def keras_weights(layer: Any) -> Iterator[tuple[str, Any]]:
    """By name. Sublayers repeat names, so later ones are numbered."""
    counts: dict[str, int] = {}
    for weight in layer.weights:
        count = counts[weight.name] = counts.get(weight.name, 0) + 1
        yield weight.name if count == 1 else f"{weight.name}_{count}", weight


class Place(NamedTuple):
    """Where a model keeps one array."""

    module: Any
    name: str
    slot: Slot

    @property
    def array(self) -> Any:
        return getattr(self.module, self.name)

    @property
    def is_added(self) -> bool:
        return isinstance(self.module, Added)


# A standalone file has its own `Slot` and `Manifest`, which may be older than these attributes.
def is_saved(slot: Slot) -> bool:
    """Whether it is a field that checkpoints hold."""
    return slot.is_field and getattr(slot, "saved", True)


def mask_path(path: str, place: Place) -> str:
    """That of the mask of the weight at this path."""
    return join(path.rpartition(".")[0], path_in(place.module._manifest, place.slot.mask or ""))


def start_of(place: Place) -> Start | None:
    starts = () if place.is_added else getattr(place.module._manifest, "starts", ())
    return next((start for start in starts if start.name == place.name), None)


def is_blank(place: Place) -> bool:
    """Whether `load` has had it made with no values, and has yet to write them."""
    return is_saved(place.slot) and start_of(place) is not None


def manifest_of(model: object) -> Manifest:
    manifest = getattr(model, "_manifest", None)
    if manifest is None:  # a standalone file has a class of its own for it
        raise SpecError(
            f"{type(model).__name__} is not a model that isolayer made. "
            "Make one with lower(spec, backend) or a generated class, and pass it first."
        )
    return manifest


def runtime_of(model: object) -> Any:
    """The `runtime` module of a model's backend."""
    return find_backend(manifest_of(model).backend).runtime


def member(holder: Any, key: str) -> Any:
    """One step along a path, through a module or a framework's list or dict."""
    if hasattr(holder, "_manifest"):
        return getattr(holder, key)
    return holder[key] if hasattr(holder, "keys") else holder[int(key)]


def member_for(module: object, part: str) -> str:
    """The attribute that one part of a path stands for, with the key if it is in a container."""
    manifest: Any = getattr(module, "_manifest", None)
    names = names_in(manifest)
    return member_named(names, manifest.children, part) if names else part


@functools.cache
def _keys(path: str) -> tuple[str, ...]:
    return tuple(path.split("."))


def reach(model: Any, path: str) -> Any:
    for key in _keys(path):
        model = model[int(key)] if type(model) is list else member(model, key)
    return model


def walk(model: Any, by_attribute: bool = False) -> list[tuple[str, Model, str]]:
    """Each path to a module, with the module and its first path. A shared one is entered once.

    `by_attribute` gives what `reach` takes in place of each path.
    """
    found = [("", model, "")]
    _visit(model, manifest_of(model), "", {id(model): ""}, found, by_attribute)
    return found


def _visit(
    module: Model,
    manifest: Manifest,
    prefix: str,
    firsts: dict[int, str],
    found: list[Any],
    by_attribute: bool,
) -> None:
    is_renamed = not by_attribute and names_in(manifest)
    for name in manifest.children:
        try:
            child, path = (
                reach(module, name),
                prefix + (path_in(manifest, name) if is_renamed else name),
            )
        except LookupError:  # a user has removed it, which a call will point out
            continue
        # A user may have swapped a child for a module of their own.
        if inner := getattr(child, "_manifest", None):
            first = firsts.setdefault(id(child), path)
            found.append((path, child, first))
            if inner.children and first == path:
                _visit(child, inner, f"{path}.", firsts, found, by_attribute)


def modules(model: object) -> dict[str, Any]:
    return {path: module for path, module, first in walk(model) if path == first}


def places(model: object) -> dict[str, Place]:
    """Every array that the spec declares, by path, constants and random streams included."""
    return {
        join(path, path_in(module._manifest, name)): Place(module, name, slot)
        for path, module in modules(model).items()
        for name, slot in manifest_of(module).slots.items()
    }


class Inventory(NamedTuple):
    """All that a model holds, whether its spec declares it or a user has put it there."""

    modules: dict[str, Any]
    places: dict[str, Place]
    aliases: dict[str, str]  # the first path of each module or array that has another
    unstorable: list[str]

    def first_path(self, path: str) -> str:
        keys = path.split(".")
        for count in range(len(keys), 0, -1):
            if (first := self.aliases.get(".".join(keys[:count]))) is not None:
                return self.first_path(join(first, *keys[count:]))
        return path


def _additions_to(module: Model) -> Additions:
    return getattr(runtime_of(module), "additions", lambda module: iter(()))(module)


def inventory(model: object) -> Inventory:
    return inventory_by(_additions_to, model)


def inventory_by(additions: Callable[[Any], Additions], model: object) -> Inventory:
    found, firsts = Inventory({}, {}, {}, []), dict[int, str]()

    def is_new(path: str, thing: Any) -> bool:
        if (first := firsts.setdefault(id(thing), path)) != path:
            found.aliases[path] = first
        return first == path

    def enter(prefix: str, root: object) -> None:
        paths = {join(prefix, path): module for path, module, _ in walk(root)}
        new = {path: module for path, module in paths.items() if is_new(path, module)}
        found.modules.update(new)
        for path, module in new.items():
            for name, slot in module._manifest.slots.items():
                found.places[join(path, path_in(module._manifest, name))] = Place(
                    module, name, slot
                )
        for path, module in new.items():
            for name, item in additions(module):
                add(join(path, path_in(module._manifest, name)), item)

    def add(path: str, item: Any) -> None:
        if not isinstance(item, Added):
            if path not in found.modules and is_new(path, item):
                enter(path, item)
        elif item.slot is None:
            found.unstorable.append(path)
        else:
            found.places[path] = Place(item, "array", item.slot)

    enter("", model)
    for path, module in found.modules.items():
        for alias, target in getattr(module._manifest, "path_aliases", ()):
            # A user may have put a child there that has such an array of its own.
            if found.first_path(join(path, alias)) not in found.places:
                found.aliases[join(path, alias)] = found.first_path(join(path, target))
    return found


def warn_of_hidden_layers(found: Inventory) -> None:
    for path in _functions_with_layers(found):
        warn_of_model(
            f"{path} is a function that uses a layer from outside the model, which is neither "
            "saved nor trained. Hold that layer in a module, or on JAX in a pytree."
        )


def _functions_with_layers(found: Inventory) -> list[str]:
    known = {id(module) for module in found.modules.values()}

    def is_outside(value: object) -> bool:
        is_layer = hasattr(value, "_manifest") or hasattr(type(value), "trainable_variables")
        return is_layer and id(value) not in known

    return [
        join(path, path_in(module._manifest, name))
        for path, module in found.modules.items()
        for name in module._manifest.children
        if any(map(is_outside, captured(find(module, name))))
    ]


def read(place: Place) -> Array:
    if is_blank(place):
        raise SpecError(f"{place.name} has no values until load returns. Use the model after that.")
    to_numpy = runtime_of(place.module).to_numpy
    array = np.array(to_numpy(place.array), np.int64 if place.slot.dtype == dtypes.INT else None)
    if place.slot.mask:
        array[np.logical_not(to_numpy(getattr(place.module, place.slot.mask)))] = 0
    return array
