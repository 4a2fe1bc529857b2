"""Expressions for what a node refers to: values, sizes, shapes, indices, dtypes and devices."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from isolayer.backends.codegen.scope import FileScope, LayerScope
from isolayer.backends.codegen.statements import Statement, Variable
from isolayer.backends.codegen.syntax import Binding, expression, fill, literal
from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import (
    Graph,
    Value,
)
from isolayer.spec.ir.shapes import Dims, fold, same_shape
from isolayer.spec.ir.sizes import (
    Atom,
    Axes,
    Dim,
    Extent,
    IntArgument,
    Quotient,
    Rank,
    Size,
    from_terms,
    terms_of,
)
from isolayer.spec.ops.slices import Index

# Of parameters. Those in a nest go by their paths, and need other names as variables.
Names: TypeAlias = Sequence[str] | Mapping[str, str]


class Expressions:
    """`scope` is None for a plain function, which has no layer."""

    def __init__(
        self, graph: Graph, arguments: Names, file: FileScope, scope: LayerScope | None
    ) -> None:
        self._graph, self._file, self._dialect, self._layer_scope = graph, file, file.dialect, scope
        own = arguments if isinstance(arguments, Mapping) else {name: name for name in arguments}
        self._arguments = {path: Variable(name) for path, name in own.items()}
        self._bindings: dict[Value, Binding] = {
            value: self._arguments[name] for name, value in graph.inputs.items()
        }
        self._atoms: dict[Atom, Variable] = {}
        self._statements: list[Statement] = []

    @property
    def _scope(self) -> LayerScope:
        assert self._layer_scope, "a plain form may use only its operands"
        return self._layer_scope

    def _context(self, dtype: str) -> dict[str, Binding]:
        return {"DTYPE": lambda: self._dtype(dtype), "DEVICE": self._device}

    def _dtype(self, dtype: str) -> ast.expr:
        if dtype == dtypes.WIDE and not self._layer_scope and (own := self._of_input(dtype)):
            return own
        if dtype == dtypes.WIDE:
            return fill(self._dialect.wide_dtype, {"dtype": lambda: self._dtype(dtypes.FLOAT)})
        if dtype == dtypes.INT:
            return expression(self._dialect.int_dtype)
        if dtype == "float64" and self._dialect.float64_dtype:
            return expression(self._dialect.float64_dtype)
        if dtype != dtypes.FLOAT:
            return expression(self._dialect.named_dtype.format(dtype))
        if self._layer_scope and self._layer_scope.model_float:
            return expression(self._layer_scope.model_float)
        if own := self._of_input(dtype):
            return own
        if not self._layer_scope:
            raise SpecError(
                "it makes values of the model's float, but has no argument of that dtype. Name the "
                'dtype, as in ops.astype(x, "float32") or ops.zeros(shape, y.dtype).'
            )
        return expression("iso.model_dtype(self)")

    def _of_input(self, dtype: str) -> ast.expr | None:
        values = (value for value in self._graph.inputs.values() if value.type.dtype == dtype)
        return next((ast.Attribute(self._any(value), "dtype") for value in values), None)

    def _device(self) -> ast.expr:
        for value in self._graph.inputs.values():
            return ast.Attribute(self._any(value), "device")
        return expression("iso.model_device(self)")

    def _any(self, value: Any) -> ast.expr:
        if isinstance(value, Value):
            return self._bindings[value]()
        if isinstance(value, Size):
            return self._size(value)
        if isinstance(value, Index):
            entries = [*map(self._any, value)]
            return entries[0] if len(entries) == 1 else ast.Tuple(entries)
        if isinstance(value, slice):
            parts = value.start, value.stop, value.step
            return ast.Slice(*(None if part is None else self._any(part) for part in parts))
        if isinstance(value, tuple) and any(isinstance(entry, Size | Axes) for entry in value):
            return self._shape(value)
        if value is ...:
            return ast.Constant(...)
        return expression(literal(value))

    def _shape(self, shape: Dims) -> ast.expr:
        for name, value in self._graph.inputs.items():
            if same_shape(shape, value.type.shape):
                return self._axes(Axes(name))
        shape = fold(shape)
        if len(shape) == 1 and isinstance(shape[0], Axes):
            return self._axes(shape[0])
        return ast.Tuple(
            [ast.Starred(self._axes(s)) if isinstance(s, Axes) else self._size(s) for s in shape]
        )

    def _axes(self, axes: Axes) -> ast.expr:
        cut = repr(axes).removeprefix(f"{axes.argument}.shape")
        return fill(self._dialect.shape + cut, {"x": self._arguments[axes.argument]})

    def _size(self, size: Extent) -> ast.expr:
        total: ast.expr | None = None
        for atoms, factor in terms_of(size):
            shown = factor if total is None else abs(factor)
            factors = [*map(self._atom, atoms)]
            if shown != 1 or not atoms:
                factors.insert(0, expression(str(shown)))
            term = functools.reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), factors)
            sign = ast.Add() if factor > 0 else ast.Sub()
            total = term if total is None else ast.BinOp(total, sign, term)
        return total or ast.Constant(0)

    def _atom(self, atom: Atom) -> ast.expr:
        if isinstance(atom, IntArgument):
            return self._arguments[atom.argument]()
        if isinstance(atom, Rank):
            return fill(self._dialect.rank, {"x": self._arguments[atom.argument]})
        if atom in self._atoms:
            return self._atoms[atom]()
        value: ast.expr
        if isinstance(atom, Dim):
            value = ast.Subscript(self._axes(Axes(atom.argument)), expression(str(atom.index)))
        elif isinstance(atom, Quotient):
            dividend, divisor = from_terms(atom.dividend), from_terms(atom.divisor)
            value = ast.BinOp(self._size(dividend), ast.FloorDiv(), self._size(divisor))
        else:
            value = ast.Call(expression("math.prod"), [self._axes(atom.axes)], [])
        name = self._graph.size_names.get(atom)
        if name is None and isinstance(atom, Dim):
            return value
        variable = self._atoms[atom] = Variable(name or "size")
        self._statements.append(Statement(value, (variable,)))
        return variable()
