"""Runs generated source that has no file, so that tracebacks show it and its models pickle."""

import functools
import hashlib
import linecache
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, SupportsIndex


@functools.cache
def _load(source: str) -> ModuleType:
    name = f"isolayer_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = f"<{name}>"
    linecache.cache[module.__file__] = len(source), None, source.splitlines(True), module.__file__
    exec(compile(source, module.__file__, "exec"), vars(module))
    for member in vars(module).values():
        if isinstance(member, type) and member.__module__ == name:
            set_recipe(member, load_class, source, member.__name__)
    return module


def load_class(source: str, name: str) -> type:
    return getattr(_load(source), name)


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
