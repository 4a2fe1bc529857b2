"""Classes that no file defines, and how a pickle makes them again: generated, and named tuples."""

import collections
import functools
import hashlib
import importlib.abc
import importlib.util
import linecache
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, SupportsIndex


class _InMemory(importlib.abc.InspectLoader):
    """AutoGraph empties `linecache`, which then asks a module's loader for the source."""

    def __init__(self, source: str) -> None:
        self._source = source

    def get_source(self, fullname: str) -> str:
        return self._source


@functools.cache
def _load(source: str) -> ModuleType:
    name = f"isolayer_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = importlib.util.module_from_spec(ModuleSpec(name, _InMemory(source)))
    module.__file__ = f"{name}.py"
    sys.modules[name] = module
    linecache.lazycache(module.__file__, vars(module))
    exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def load_class(source: str, name: str, *kernels: object) -> type:
    """`kernels` are the user's own that the source names, and that a pickle must take along."""
    module = _load(source)
    if "_recipe" not in vars(cls := getattr(module, name)):
        for member in vars(module).values():
            if isinstance(member, type) and member.__module__ == module.__name__:
                set_recipe(member, load_class, source, member.__name__, *kernels)
    return cls


def set_recipe(cls: type, make: Callable[..., type], *ingredients: Any) -> None:
    """Says how another process can make a class that it cannot import."""
    cls._recipe = make, ingredients  # type: ignore[attr-defined]


def recipe_of(cls: type) -> Any:
    return vars(cls).get("_recipe", cls)


def from_recipe(recipe: Any) -> type:
    return recipe if isinstance(recipe, type) else recipe[0](*recipe[1])


def _blank(recipe: Any) -> Any:
    return object.__new__(from_recipe(recipe))


class PicklesByRecipe:
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _blank, (recipe_of(type(self)),), *super().__reduce_ex__(2)[2:]


@functools.cache
def named_tuple(name: str, *fields: str) -> Any:
    """One class for these names, on which a pickle can rely in any process."""

    def reduce(self: Any) -> Any:
        return _unpickled, (name, fields, tuple(self))

    make: Any = collections.namedtuple
    cls = make(name, fields, rename=True)
    cls.__reduce__ = reduce
    return cls


def _unpickled(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return named_tuple(name, *fields)(*values)
