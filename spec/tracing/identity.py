"""Finds out whether a spec's code could tell equal layers apart.

For that it needs `id` or `hash`, or a layer from outside to compare with, as in `factors[self]`.
So this follows every name that the code can read, and distrusts whatever it cannot look into.
"""

import builtins
import dataclasses
import enum
import functools
import sys
from collections.abc import Iterable, Iterator
from numbers import Number
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace

import numpy as np

from isolayer.spec.fields import child
from isolayer.spec.kernel import names_in
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Method

_ATOMS = (type(None), Number, str, bytes, range, slice, enum.Enum, np.generic, np.dtype)
_REVEALING = (id, hash, globals, eval, exec)
_LIBRARIES = {"isolayer", "numpy", *sys.stdlib_module_names}
# Constructors leave what they find in the fields, and `dataclass` writes the others.
_HARMLESS = ("__init__", "__post_init__", "__repr__", "__eq__", "__hash__")


class IdentityCheck:
    """Remembers its answers, so it serves only while no code of the spec's runs."""

    def __init__(self) -> None:
        self._answers: dict[int, tuple[object, bool]] = {}

    def could_tell(self, root: object) -> bool:
        """For a class, or for a value that a layer holds."""
        if id(root) not in self._answers:
            self._answers[id(root)] = root, _reaches_an_identity(root)
        return self._answers[id(root)][1]


def parts_of(value: object) -> Iterable[object] | None:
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


def _reaches_an_identity(root: object) -> bool:
    seen, pending = {id(root): root}, [root]
    while pending:
        reached = _reached_from(pending.pop())
        if reached is None:
            return True
        pending += (seen.setdefault(id(each), each) for each in reached if id(each) not in seen)
    return False


def _reached_from(value: object) -> Iterable[object] | None:
    if isinstance(value, Layer) or any(value is each for each in _REVEALING):
        return None
    if isinstance(value, np.ndarray):
        return None if value.dtype == object else ()
    if isinstance(value, (*_ATOMS, ModuleType, child)):
        return ()
    if isinstance(value, Method):
        return [value.function]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, tuple | set | frozenset):
        return [*value, type(value)]
    if isinstance(value, type):
        return _members(value)
    if isinstance(value, FunctionType):
        captured = parts_of(value)
        if captured is None or _is_library(value.__globals__.get("__name__")):
            return captured
        return [*captured, *_named_by(value, captured)]
    if _is_ours_or_builtin(value):
        return ()
    parts = parts_of(value)
    return None if parts is None else [*parts, type(value)]


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_ours_or_builtin(value: object) -> bool:
    """An op's record, a field's descriptor, a ufunc or a function such as `abs`."""
    if isinstance(value, BuiltinFunctionType):  # or a method, such as a dict's `get`
        return isinstance(value.__self__, ModuleType | None)
    return type(value).__module__.partition(".")[0] in ("isolayer", "numpy")


def _members(cls: type) -> Iterator[object]:
    for base in (base for base in cls.__mro__ if not _is_library(base.__module__)):
        for name, member in vars(base).items():
            is_bookkeeping = name.startswith("__") and not isinstance(member, FunctionType)
            if not is_bookkeeping and name not in _HARMLESS:
                yield member


def _named_by(function: FunctionType, captured: Iterable[object]) -> list[object]:
    """Its globals, and what it may read of its own project's modules."""
    names = {*names_in(function.__code__)}
    scope = vars(builtins) | function.__globals__
    found = [scope[name] for name in names if name in scope]
    found += [sys.modules[name] for name in names if name in sys.modules]  # a local import
    modules = [each for each in (*found, *captured) if isinstance(each, ModuleType)]
    for module in modules:
        if not _is_library(module.__name__):
            members = [vars(module)[name] for name in names if name in vars(module)]
            found += members
            modules += (x for x in members if isinstance(x, ModuleType) and x not in modules)
    return found
