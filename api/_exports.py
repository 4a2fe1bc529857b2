"""Public names that are imported on first use, so that a program loads only what it needs."""

import importlib
import sys
from collections.abc import Callable, Mapping


def lazily(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `homes` has the names to take from each module."""
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def find(name: str) -> object:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = home_of[name]
        if home == package:
            return importlib.import_module(f"{package}.{name}")
        member = getattr(importlib.import_module(home), name)
        setattr(sys.modules[package], name, member)
        return member

    return find, lambda: sorted({*vars(sys.modules[package]), *home_of})
