"""Prints the class of one layer by itself, with its sizes as numbers."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isolayer.backends.codegen.loops import free_name, range_of, runs, shifted
from isolayer.backends.codegen.methods import print_method
from isolayer.backends.codegen.scope import FileScope, LayerScope
from isolayer.backends.codegen.syntax import (
    expression,
    f_string,
    indented,
    is_name,
    literal,
)
from isolayer.spec.errors import SpecError
from isolayer.spec.fields import ArrayField
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.streams import STREAM
from isolayer.spec.ir.values import is_literal
from isolayer.spec.layer import Layer
from isolayer.spec.passes.accumulators import stored_dtype
from isolayer.spec.passes.frozen_fields import slot_options
from isolayer.spec.structure import path_to, structure_of

_LONGEST_INLINE_CONSTANT = 60
OUR_ATTRIBUTES = ("_manifest", "_recipe", "_public", "_other_statics", STREAM)
# Released specs could use these, so a static of such a name is only left out of the class.
_NOT_FOR_STATICS = ("_spec", "_keras_numbers")


class Draft(NamedTuple):
    """Equal layers have equal drafts. A child's class is a name such as `__draft_3__`."""

    spec: str  # the name of its class
    summary: str
    statics: tuple[tuple[str, str], ...]  # those that are literals, as code
    other_statics: tuple[str, ...]
    functions: str  # the constructor's body is the first
    paths: tuple[str, ...] = ()  # the lines for its path names and aliases


class ClassPrinter:
    def __init__(self, scope: LayerScope, file: FileScope) -> None:
        self._scope, self._program, self._file = scope, scope.program, file
        self._layer, self._dialect = scope.layer, file.dialect
        self._structure = structure_of(scope.layer)
        self._path = scope.program.paths[scope.layer]
        self.constants: dict[str, NDArray[np.generic]] = {}  # that belong in the data file

    def draft(self) -> Draft:
        methods = self._program.methods[self._layer]
        self._check_names([*self._structure.arrays, *self._structure.holders, *methods])
        summary = inspect.cleandoc(type(self._layer).__doc__ or "").partition("\n\n")[0]
        lines = ["def __init__(self, setup: iso.Setup) -> None:", *indented(self._constructor())]
        for method in methods.values():
            lines += print_method(method, self._file, self._scope)
        name = type(self._layer).__name__
        return Draft(
            name if is_name(name) else "Layer",
            summary,
            *self._statics(),
            "\n".join(lines),
            self._paths(),
        )

    def _paths(self) -> tuple[str, ...]:
        structure = self._structure
        members = {*structure.arrays, *structure.holders}
        tables = {
            "__path_names__": [pair for pair in structure.path_names if pair[0] in members],
            "__path_aliases__": structure.path_aliases,
        }
        return tuple(f"{name} = {dict(pairs)!r}" for name, pairs in tables.items() if pairs)

    def _is_free(self, name: str) -> bool:
        is_ours = name.startswith(("__", "_constant_")) or name in OUR_ATTRIBUTES
        return is_name(name) and not is_ours and name not in self._dialect.reserved

    def _check_names(self, names: list[str]) -> None:
        for name in names:
            if not self._is_free(name):
                raise SpecError(
                    f"{name!r} cannot be a field or method on {self._dialect.framework}, "
                    "whose modules have their own use for that name. Rename it."
                )

    def _statics(self) -> tuple[tuple[tuple[str, str], ...], tuple[str, ...]]:
        values = {**self._structure.statics, **dict.fromkeys(self._structure.absent)}
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
        free = [name for name in plain if self._is_free(name)]
        # A class attribute named like an import would hide it from the annotations below.
        hidden = {*self._file.taken_names, *_NOT_FOR_STATICS}
        shown = {n: literal(plain[n]) for n in free if is_literal(plain[n]) and n not in hidden}
        return tuple(shown.items()), tuple(name for name in free if name not in shown)

    def _constructor(self) -> list[str]:
        body = ["super().__init__(setup)", *map(self._field, self._structure.arrays.values())]
        for name, (array, dtype) in self._scope.constants.items():
            body.append(self._constant(name, array, dtype))
        if self._layer in self._program.drawing:
            body.append(f"self.{STREAM} = setup.stream()")
        for name, holder in self._structure.holders.items():
            # A type checker would take each entry of a container for the base class.
            kind = "" if isinstance(holder, Layer) else ": iso.Layers"
            body.append(f"self.{name}{kind} = {self._holder(holder, name, [name])}")
        return body

    def _field(self, field: ArrayField) -> str:
        initial = "iso.GIVEN"
        if isinstance(field.initial, Initializer):
            initial = f"init.{field.initial.name}"
            if field.initial.arguments:
                initial += f"({', '.join(map(literal, field.initial.arguments))})"
            if field.initial.zero_row is not None:
                initial += f".with_zero_row({literal(field.initial.zero_row)})"
        options = slot_options(self._program, self._layer, field.name)
        keywords = [f"{name}={literal(value)}" for name, value in options.items()]
        dtype = stored_dtype(self._program, self._layer, field.name)
        items = [literal(field.shape), initial, *_dtype_keyword(dtype), *keywords]
        if not field.saved:
            template = self._dialect.unsaved_buffer
            return self._attribute(field.name, field.role, [*items, "saved=False"], template)
        return self._attribute(field.name, field.role, items)

    def _constant(self, name: str, array: NDArray[np.generic], dtype: str) -> str:
        values = literal(array.tolist()) if 0 < array.size < _LONGEST_INLINE_CONSTANT else ""
        if not 0 < len(values) <= _LONGEST_INLINE_CONSTANT:
            values, self.constants[name] = "iso.GIVEN", array
        return self._attribute(name, "constant", [values, *_dtype_keyword(dtype)])

    def _attribute(self, name: str, role: str, items: list[str], template: str = "") -> str:
        array = f"setup.{role}({', '.join([literal(name), *items])})"
        code = (template or getattr(self._dialect, role)).format(array=array, name=literal(name))
        return f"self.{name} = {code}"

    def _holder(self, holder: object, path: str, written: Sequence[object]) -> str:
        """`written` has the parts of the path, with a loop's counter in place of an index."""
        if isinstance(holder, Layer):
            first = self._program.paths[holder]
            if first != path_to(self._layer, self._path, path):
                return f"setup.shared({f_string(written)}, first={literal(first)})"
            return f"{self._scope.class_of(holder)}(setup.at({f_string(written)}))"
        if not _holds_a_layer(holder):
            return "None"  # it is part of the code
        # Entries that stand directly under the layer get no container of the framework's.
        is_bare = (path, "") in self._structure.path_names
        if isinstance(holder, list | tuple):
            code = self._list(holder, path, written)
            return code if is_bare else self._dialect.sequence.format(code)
        assert isinstance(holder, dict)
        items = []
        for key, item in holder.items():
            if key in self._dialect.reserved_keys and not is_bare:
                raise SpecError(
                    f"{key!r} cannot be a key of {path} on {self._dialect.framework}, "
                    "whose containers have their own use for that name. Rename it."
                )
            code = self._holder(item, f"{path}.{key}", [*written, f".{key}"])
            items.append(f"{literal(key)}: {code}")
        code = f"{{{', '.join(items)}}}"
        return code if is_bare else self._dialect.mapping.format(code)

    def _list(self, holder: Sequence[object], path: str, written: Sequence[object]) -> str:
        outer = {getattr(getattr(part, "left", part), "id", "") for part in written}
        counter = free_name("i", {*outer, *self._structure.statics})

        def item(at: int, index: object) -> str:
            return self._holder(holder[at], f"{path}.{at}", [*written, ".", index])

        first_turn = expression(counter)
        keys = [item(at, first_turn) for at in range(len(holder))]
        items = []
        for run in runs(len(keys), lambda run, at: keys[at] == keys[at - run.period]):
            if run.turns == 1 or {*keys[run.start : run.stop]} == {"None"}:
                items += [item(at, at) for at in range(run.start, run.stop)]
                continue
            turn = [item(run.start + n, expression(shifted(counter, n))) for n in range(run.period)]
            loop = f"for {counter} in {range_of(run.start, run.turns, run.period)}"
            code = f"{turn[0]} {loop}"
            if run.period > 1:
                code = f"layer {loop} for layer in ({', '.join(turn)})"
            if run.stop - run.start == len(holder):
                return f"[{code}]"
            items.append(f"*({code})")
        return f"[{', '.join(items)}]"


def _holds_a_layer(holder: object) -> bool:
    if isinstance(holder, list | tuple | dict):
        return any(map(_holds_a_layer, holder.values() if isinstance(holder, dict) else holder))
    return isinstance(holder, Layer)


def _dtype_keyword(dtype: str) -> list[str]:
    if dtype == dtypes.FLOAT:
        return []
    return [f"dtype={literal(dtype) if dtypes.is_float(dtype) else dtype}"]
