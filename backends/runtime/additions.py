"""Finds what users put into a live model: children of their framework's own, and loose arrays.

A backend's `runtime.additions(module)` yields, by path from that module, each isolayer module and
each undeclared array that it holds. It does not look inside the former.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from isolayer.backends.runtime.setup import Manifest, Slot, dtype_name
from isolayer.spec.ir.values import join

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


def searched(module: Any, members: Callable[[Any], Iterable[tuple[Any, Any]]]) -> Additions:
    """For a framework whose arrays change in place. `members` lists what any one object holds."""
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


def contained(node: Any) -> Iterable[tuple[Any, Any]]:
    """The entries of a list, tuple or dict."""
    if isinstance(node, list | tuple):
        return enumerate(node)
    return node.items() if isinstance(node, dict) else ()


def captured(child: Any) -> list[Any]:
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
