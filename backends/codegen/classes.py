"""Prints the inside of one layer's class."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from isolayer.backends.codegen.methods import print_method
from isolayer.backends.codegen.scope import LayerScope
from isolayer.backends.codegen.syntax import (
    INDENT,
    LINE_LENGTH,
    bracketed,
    docstring,
    expression,
    indented,
    is_name,
    literal,
    wrapped,
)
from isolayer.spec import Layer
from isolayer.spec.errors import SpecError
from isolayer.spec.fields import ArrayField
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Program
from isolayer.spec.ir.streams import STREAM
from isolayer.spec.ir.values import is_literal, join
from isolayer.spec.passes.accumulators import stored_dtype
from isolayer.spec.structure import structure_of

if TYPE_CHECKING:
    from isolayer.backends.codegen.files import FileScope

_WIDTH = LINE_LENGTH - 2 * len(INDENT)
_LONGEST_INLINE_CONSTANT = 60
_OUR_ATTRIBUTES = ("_manifest", "_recipe", "_public", "_other_statics", STREAM)
_OPTIONS = [
    *("self", "*", "seed: int = 0", 'dtype: str = "float32"'),
    *('kernels: str = "auto"', 'random: str = "native"'),
]


class ClassPrinter:
    def __init__(
        self,
        scope: LayerScope,
        program: Program,
        file: FileScope,
        arrays: dict[str, NDArray[Any]],
    ) -> None:
        """`arrays` collects, by path, those that belong in the data file."""
        self._scope, self._program, self._file = scope, program, file
        self._layer, self._dialect = scope.layer, file.dialect
        self._structure = structure_of(scope.layer)
        self._path, self._arrays = program.paths[scope.layer], arrays

    def lines(self, root_setup: Callable[[], str] | None = None) -> list[str]:
        """A root takes the model's options, and starts with what `root_setup` gives."""
        methods = self._program.methods[self._layer]
        self._check_names([*self._structure.arrays, *self._structure.holders, *methods])
        summary = inspect.cleandoc(type(self._layer).__doc__ or "").partition("\n\n")[0]
        sections = [
            docstring(summary) if summary else [],
            self._statics(),
            self._constructor(root_setup),
            *(print_method(method, self._file, self._scope) for method in methods.values()),
        ]
        return [line for section in sections if section for line in ("", *section)][1:]

    def _is_free(self, name: str) -> bool:
        is_ours = name.startswith(("__", "_constant_")) or name in _OUR_ATTRIBUTES
        return is_name(name) and not is_ours and name not in self._dialect.reserved

    def _check_names(self, names: list[str]) -> None:
        for name in names:
            if not self._is_free(name):
                raise SpecError(
                    f"{name!r} cannot be a field or method on {self._dialect.framework}, "
                    "whose modules have their own use for that name. Rename it."
                )

    def _statics(self) -> list[str]:
        values = {**self._structure.statics, **dict.fromkeys(self._structure.absent)}
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
        free = [name for name in plain if self._is_free(name)]
        # A class attribute named like an import would hide it from the annotations below.
        shown = [n for n in free if is_literal(plain[n]) and n not in self._file.taken_names]
        others = tuple(name for name in free if name not in shown)
        return [
            *(f"{name} = {literal(plain[name])}" for name in shown),
            *[f"_other_statics = {literal(others)}"] * bool(others),
        ]

    def _constructor(self, root_setup: Callable[[], str] | None) -> list[str]:
        body = ["super().__init__(setup)"]
        for field in self._structure.arrays.values():
            body += self._field(field)
        for name, (array, dtype) in self._scope.constants.items():
            body += self._constant(name, array, dtype)
        if self._layer in self._program.drawing:
            body.append(f"self.{STREAM} = setup.stream()")
        for name, holder in self._structure.holders.items():
            first, *rest = self._holder(holder, name)
            # A type checker would take each entry of a container for the base class.
            body += [f"self.{name}{': iso.Layers' * bool(rest)} = {first}", *rest]
        if root_setup is None:
            if len(body) == 1:
                return []
            return ["def __init__(self, setup: iso.Setup) -> None:", *indented(body)]
        signature = bracketed("def __init__(", _OPTIONS, ") -> None:", _WIDTH + len(INDENT))
        return [*signature, *indented([f"setup = {root_setup()}", *body])]

    def _field(self, field: ArrayField) -> list[str]:
        if isinstance(field.initial, Initializer):
            name, arguments = field.initial.name, field.initial.arguments
            initial = f"init.{name}" + f"({', '.join(map(literal, arguments))})" * bool(arguments)
        else:
            initial = self._given(field.name, field.initial)
        mask = [f"mask={literal(field.mask)}"] if field.mask else []
        dtype = stored_dtype(self._program, self._layer, field.name)
        items = [literal(field.shape), initial, *_dtype_keyword(dtype), *mask]
        return self._attribute(field.name, field.role, items)

    def _constant(self, name: str, array: NDArray[Any], dtype: str) -> list[str]:
        values = literal(array.tolist()) if 0 < array.size < _LONGEST_INLINE_CONSTANT else ""
        if not 0 < len(values) <= _LONGEST_INLINE_CONSTANT:
            values = self._given(name, array)
        return self._attribute(name, "constant", [values, *_dtype_keyword(dtype)])

    def _given(self, name: str, array: NDArray[Any]) -> str:
        self._arrays[join(self._path, name)] = array
        return "iso.GIVEN"

    def _attribute(self, name: str, role: str, items: list[str]) -> list[str]:
        array = f"setup.{role}({', '.join([literal(name), *items])})"
        code = getattr(self._dialect, role).format(array=array, name=literal(name))
        return wrapped(f"self.{name} = ", expression(code), _WIDTH)

    def _holder(self, holder: Any, path: str) -> list[str]:
        if isinstance(holder, Layer):
            first = self._program.paths[holder]
            if first != join(self._path, path):
                return [f"setup.shared({literal(path)}, first={literal(first)})"]
            return [f"{self._scope.class_of(holder)}(setup.at({literal(path)}))"]
        if not any(child.startswith(f"{path}.") for child in self._structure.children):
            return ["None"]  # it holds no layer, so it is part of the code
        is_mapping = isinstance(holder, dict)
        opening, closing = self._dialect.mapping if is_mapping else self._dialect.sequence
        items = []
        for key, item in holder.items() if is_mapping else enumerate(holder):
            if key in self._dialect.reserved_keys:
                raise SpecError(
                    f"{key!r} cannot be a key of {path} on {self._dialect.framework}, "
                    "whose containers have their own use for that name. Rename it."
                )
            lines = self._holder(item, f"{path}.{key}")
            lines[0] = f"{literal(key)}: " * is_mapping + lines[0]
            lines[-1] += ","
            items += lines
        return [opening, *indented(items), closing]


def _dtype_keyword(dtype: str) -> list[str]:
    if dtype == dtypes.FLOAT:
        return []
    return [f"dtype={literal(dtype) if dtypes.is_float(dtype) else dtype}"]
