"""Prints one graph as the body of a function."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from isolayer.backends.printing.statements import Statement, Variable, render
from isolayer.backends.printing.syntax import Binding, expression, fill, literal, unparse
from isolayer.spec import dtypes
from isolayer.spec.errors import SpecError
from isolayer.spec.graph import Apply, Call, Constant, Graph, Load, Node, Requirement, Store, Value
from isolayer.spec.shapes import Dims, fold, same_shape
from isolayer.spec.sizes import (
    Atom,
    Axes,
    Dim,
    Extent,
    IntArgument,
    Quotient,
    Rank,
    Size,
    evaluate,
    from_terms,
    terms_of,
)
from isolayer.spec.structure import structure_of

if TYPE_CHECKING:
    from isolayer.backends.printing.files import FileScope
    from isolayer.backends.printing.scope import LayerScope


def _text(code: str) -> Binding:
    return lambda: expression(code)


class Body:
    """`scope` is None for a plain function, which has no layer."""

    def __init__(
        self, graph: Graph, arguments: Sequence[str], file: FileScope, scope: LayerScope | None
    ) -> None:
        self._graph, self._file, self._dialect, self._layer_scope = graph, file, file.dialect, scope
        self._arguments = {name: Variable(name) for name in arguments}
        self._bindings: dict[Value, Binding] = {
            value: self._arguments[name] for name, value in graph.inputs.items()
        }
        self._atoms: dict[Atom, Variable] = {}
        self._statements: list[Statement] = []
        self._fields: set[Value] = set()

    @property
    def _scope(self) -> LayerScope:
        assert self._layer_scope, "a plain form may use only its operands"
        return self._layer_scope

    def lines(self, width: int) -> list[str]:
        for requirement in self._graph.requirements:
            self._require(requirement)
        for node in self._graph.nodes:
            self._node(node)
        results = [self._result(value) for value in self._graph.results]
        result = ast.Tuple(results) if self._graph.returns_tuple else results[0]
        self._statements.append(Statement(result, prefix="return "))
        return render(self._statements, [*self._arguments.values()], self._file.taken_names, width)

    def _result(self, value: Value) -> ast.expr:
        spelling = self._dialect.read_as_result if value in self._fields else "field"
        return fill(spelling, {"field": self._bindings[value]})

    def _require(self, requirement: Requirement) -> None:
        (condition, message), mentioned = requirement, {}

        def mention(atom: Atom) -> Extent:
            name = getattr(atom, "axes", atom).argument  # type: ignore[union-attr]
            mentioned[name] = self._arguments[name]
            return Size.of(atom)

        evaluate(condition.left, mention)
        evaluate(condition.right, mention)
        sides = {"a": lambda: self._size(condition.left), "b": lambda: self._size(condition.right)}
        test = fill(f"a {condition.relation} b", sides)
        call = ast.Call(
            expression("iso.require"),
            [ast.Name("self"), test, ast.Constant(message)],
            [ast.keyword(name, variable()) for name, variable in mentioned.items()],
        )
        self._statements.append(Statement(call))

    def _node(self, node: Node) -> None:
        if isinstance(node, Apply):
            self._define(node, self._apply(node), f"{node.op.name}_result")
        elif isinstance(node, Call):
            self._define(node, self._call(node), "hidden", unpacks=node.graph.returns_tuple)
        elif isinstance(node, Load):
            self._load(node)
        elif isinstance(node, Store):
            self._store(node)
        elif isinstance(node, Constant):
            [value] = node.outputs
            self._read(value, f"self.{self._scope.constant_name(node)}", is_frozen=True)

    def _define(self, node: Node, value: ast.expr, fallback: str, unpacks: bool = False) -> None:
        targets = tuple(Variable(v.name or fallback, bool(v.name)) for v in node.outputs)
        self._bindings.update(zip(node.outputs, targets, strict=True))
        self._statements.append(Statement(value, targets, unpacks, node.has_effect))

    def _read(self, value: Value, code: str, is_frozen: bool) -> None:
        is_guarded = is_frozen and dtypes.is_float(value.type.dtype)
        spelling = self._dialect.read_float_buffer if is_guarded else "field"
        names = {"field": _text(code), "path": lambda: ast.Constant(code.removeprefix("self."))}
        self._bindings[value] = lambda: fill(spelling, names)
        self._fields.add(value)

    def _load(self, node: Load) -> None:
        [value], field = node.outputs, structure_of(node.layer).arrays[node.field]
        self._read(value, f"{self._scope.access(node.layer)}.{node.field}", field.role == "buffer")
        if (node.layer, node.field) in self._scope.assigned:
            self._fields.remove(value)
            snapshot = fill(self._dialect.snapshot, {"field": self._bindings[value]})
            self._define(node, snapshot, node.field)

    def _store(self, node: Store) -> None:
        field = _text(f"{self._scope.access(node.layer)}.{node.field}")
        code = fill(self._dialect.assign, {"field": field, "value": self._bindings[node.inputs[0]]})
        if isinstance(code, ast.Assign):
            prefix = f"{unparse(code.targets[0])} = "
            self._statements.append(Statement(code.value, has_effect=True, prefix=prefix))
        else:
            self._statements.append(Statement(code, has_effect=True))

    def _call(self, node: Call) -> ast.expr:
        callee = self._scope.access(node.layer)
        if node.method.name != "forward" or callee == "self":
            callee += f".{node.method.name}"
        call = ast.Call(expression(callee), [], [])
        positional = [p.name for p in node.method.parameters if not p.keyword_only]
        for name, operand in zip(node.passed, node.inputs, strict=True):
            if positional[len(call.args) :][:1] == [name]:
                call.args.append(self._any(operand))
            else:
                call.keywords.append(ast.keyword(name, self._any(operand)))
        if self._dialect.mode_is_argument and node.method.reads_training:
            call.keywords.append(ast.keyword("training", ast.Name("training")))
        return call

    def _apply(self, node: Apply) -> ast.expr:
        op, dialect = node.op, self._dialect
        operands = dict(zip(op.operands, node.inputs, strict=True))
        if op.plain:
            layer = ast.keyword("layer", ast.Name("self"))
            function = ast.Name(self._file.plain_function(op, node.attributes))
            return ast.Call(function, [*map(self._any, node.inputs)], [layer])

        # Promotion has given the operands beside a number the dtype that the number should have.
        tensors = [
            x
            for name, x in operands.items()
            if isinstance(x, Value) and op.operands[name] != "bool"
        ]
        peer = (tensors or node.outputs)[-1]

        def number(name: str, spelling: str) -> ast.expr:
            names = self._context(peer.type.dtype)
            return fill(spelling, {**names, "number": lambda: self._any(operands[name])})

        def as_tensor(name: str) -> ast.expr:
            if isinstance(operands[name], Value):
                return self._any(operands[name])
            is_size = isinstance(operands[name], Size)
            return number(name, dialect.size_as_scalar if is_size else dialect.scalar)

        def operand(name: str) -> ast.expr:
            is_number = isinstance(operands[name], Size) and op.operands[name] != "size"
            return number(name, dialect.size_as_operand) if is_number else self._any(operands[name])

        bindings: dict[str, Binding] = {
            **self._context(node.outputs[0].type.dtype),
            **{name: functools.partial(operand, name) for name in operands},
            **{name: functools.partial(self._any, x) for name, x in node.attributes.items()},
        }
        return fill(self._spelling(node), bindings, tensor=as_tensor)

    def _spelling(self, node: Apply) -> str:
        op, backend = node.op, self._dialect.backend
        spelling = self._dialect.spellings.get(op.name) or op.spellings.get(backend)
        if spelling is None:
            raise SpecError(f"ops.{op.name} has no spelling for {backend!r}. Add one to its table.")
        if isinstance(spelling, str):
            return spelling
        types = (x.type if isinstance(x, Value) else x for x in node.inputs)
        return spelling(*types, **node.attributes)

    def _context(self, dtype: str) -> dict[str, Binding]:
        return {"DTYPE": lambda: self._dtype(dtype), "DEVICE": self._device}

    def _dtype(self, dtype: str) -> ast.expr:
        if dtype == dtypes.WIDE:
            return fill(self._dialect.wide_dtype, {"dtype": lambda: self._dtype(dtypes.FLOAT)})
        if dtype == dtypes.INT:
            return expression(self._dialect.int_dtype)
        if dtype == "float64" and self._dialect.float64_dtype:
            return expression(self._dialect.float64_dtype)
        if dtype != dtypes.FLOAT:
            return expression(self._dialect.named_dtype.format(dtype))
        if self._layer_scope and self._layer_scope.float_field:
            return expression(f"{self._scope.float_field}.dtype")
        for value in self._graph.inputs.values():
            if value.type.dtype == dtypes.FLOAT:
                return ast.Attribute(self._any(value), "dtype")
        return expression("iso.model_dtype(self)")

    def _device(self) -> ast.expr:
        for value in self._graph.inputs.values():
            return ast.Attribute(self._any(value), "device")
        return expression("iso.model_device(self)")

    def _any(self, value: Any) -> ast.expr:
        if isinstance(value, Value):
            return self._bindings[value]()
        if isinstance(value, Size):
            return self._size(value)
        if isinstance(value, tuple):
            return self._shape(value)
        return expression(literal(value))

    def _shape(self, shape: Dims) -> ast.expr:
        if not all(isinstance(size, int) for size in shape):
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
