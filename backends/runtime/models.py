"""Walks a native model of any backend."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.additions import Added, Additions, captured
from isolayer.backends.runtime.edits import find
from isolayer.backends.runtime.setup import Manifest, Slot
from isolayer.spec.errors import SpecError, warn_of_model
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import join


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


def manifest_of(model: Any) -> Manifest:
    manifest = getattr(model, "_manifest", None)
    if manifest is None:  # a standalone file has a class of its own for it
        raise SpecError(
            f"{type(model).__name__} is not a model that isolayer made. "
            "Make one with lower(spec, backend) or a generated class, and pass it first."
        )
    return manifest


def _backend_of(model: Any) -> Any:
    return find_backend(manifest_of(model).backend)


def runtime_of(model: Any) -> Any:
    return _backend_of(model).runtime


def storage_of(model: Any) -> Any:
    return _backend_of(model).storage


def member(holder: Any, key: str) -> Any:
    """One step along a path, through a module or a framework's list or dict."""
    if hasattr(holder, "_manifest"):
        return getattr(holder, key)
    return holder[key] if hasattr(holder, "keys") else holder[int(key)]


@functools.cache
def _keys(path: str) -> tuple[str, ...]:
    return tuple(path.split("."))


def reach(model: Any, path: str) -> Any:
    for key in _keys(path):
        model = model[int(key)] if type(model) is list else member(model, key)
    return model


def walk(model: Any) -> list[tuple[str, Any, str]]:
    """Each path to a module, with the module and its first path. A shared one is entered once."""
    found = [("", model, "")]
    _visit(model, manifest_of(model), "", {id(model): ""}, found)
    return found


def _visit(
    module: Any, manifest: Manifest, prefix: str, firsts: dict[int, str], found: list[Any]
) -> None:
    for name in manifest.children:
        try:
            child, path = reach(module, name), prefix + name
        except LookupError:  # a user has removed it, which a call will point out
            continue
        # A user may have swapped a child for a module of their own.
        if inner := getattr(child, "_manifest", None):
            first = firsts.setdefault(id(child), path)
            found.append((path, child, first))
            if inner.children and first == path:
                _visit(child, inner, f"{path}.", firsts, found)


def modules(model: Any) -> dict[str, Any]:
    return {path: module for path, module, first in walk(model) if path == first}


def places(model: Any) -> dict[str, Place]:
    """Every array that the spec declares, by path, constants and random streams included."""
    return {
        join(path, name): Place(module, name, slot)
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
        for count in range(1, len(keys) + 1):
            if (first := self.aliases.get(".".join(keys[:count]))) is not None:
                return self.first_path(join(first, *keys[count:]))
        return path


def _additions_to(module: Any) -> Additions:
    return getattr(runtime_of(module), "additions", lambda module: iter(()))(module)


def inventory(model: Any) -> Inventory:
    return inventory_by(_additions_to, model)


def inventory_by(additions: Callable[[Any], Additions], model: Any) -> Inventory:
    found, firsts = Inventory({}, {}, {}, []), dict[int, str]()

    def is_new(path: str, thing: Any) -> bool:
        if (first := firsts.setdefault(id(thing), path)) != path:
            found.aliases[path] = first
        return first == path

    def enter(prefix: str, root: Any) -> None:
        paths = {join(prefix, path): module for path, module, _ in walk(root)}
        new = {path: module for path, module in paths.items() if is_new(path, module)}
        found.modules.update(new)
        for path, module in new.items():
            for name, slot in module._manifest.slots.items():
                found.places[join(path, name)] = Place(module, name, slot)
        for path, module in new.items():
            for name, item in additions(module):
                add(join(path, name), item)

    def add(path: str, item: Any) -> None:
        if not isinstance(item, Added):
            if path not in found.modules and is_new(path, item):
                enter(path, item)
        elif item.slot is None:
            found.unstorable.append(path)
        else:
            found.places[path] = Place(item, "array", item.slot)

    enter("", model)
    return found


def warn_of_hidden_layers(found: Inventory) -> None:
    for path in _functions_with_layers(found):
        warn_of_model(
            f"{path} is a function that uses a layer from outside the model, which is neither "
            "saved nor trained. Hold that layer in a module, or on JAX in a pytree."
        )


def _functions_with_layers(found: Inventory) -> list[str]:
    known = {id(module) for module in found.modules.values()}

    def is_outside(value: Any) -> bool:
        is_layer = hasattr(value, "_manifest") or hasattr(type(value), "trainable_variables")
        return is_layer and id(value) not in known

    return [
        join(path, name)
        for path, module in found.modules.items()
        for name in module._manifest.children
        if any(map(is_outside, captured(find(module, name))))
    ]


def read(place: Place) -> NDArray[Any]:
    to_numpy = runtime_of(place.module).to_numpy
    array = np.array(to_numpy(place.array), np.int64 if place.slot.dtype == dtypes.INT else None)
    if place.slot.mask:
        array[np.logical_not(to_numpy(getattr(place.module, place.slot.mask)))] = 0
    return array
