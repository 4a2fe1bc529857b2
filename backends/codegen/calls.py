"""Prints the call of a layer's method: its arguments, and what takes its results."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping, Sequence

from isolayer.backends.codegen import nests
from isolayer.backends.codegen.expressions import Expressions, Names
from isolayer.backends.codegen.scope import FileScope, LayerScope
from isolayer.backends.codegen.statements import Statement, Variable
from isolayer.backends.codegen.syntax import Binding, expression, literal
from isolayer.spec.ir.graph import Call, Graph, Value
from isolayer.spec.ir.nests import Nest
from isolayer.spec.ir.signatures import Argument, absent_from, arguments_of


class Calls(Expressions):
    def __init__(
        self, graph: Graph, arguments: Names, file: FileScope, scope: LayerScope | None
    ) -> None:
        super().__init__(graph, arguments, file, scope)
        # By a nest and the bindings of its values, which are others inside a nested function.
        self._received: dict[tuple[object, ...], Binding] = {}

    def _call(self, node: Call) -> ast.Call:
        callee = self._scope.access(node.layer)
        if node.method.is_overload:
            callee = f"iso.overload({callee}, {literal(node.method.name)})"
        elif node.method.name != "forward" or callee == "self":
            callee += f".{node.method.name}"
        call = ast.Call(expression(callee), [], [])
        for at, argument in enumerate(arguments_of(node.method.parameters)):
            first = argument.leaves[0]
            if (code := self._argument(node, argument)) is None:
                continue
            if len(call.args) == at and not (first.keyword_only or first.is_plain):
                call.args.append(code)
            else:
                call.keywords.append(ast.keyword(argument.name, code))
        if self._dialect.mode_is_argument and node.method.reads_training:
            call.keywords.append(ast.keyword("training", ast.Name("training")))
        return call

    def _argument(self, node: Call, argument: Argument) -> ast.expr | None:
        """None if the call can leave it out."""
        name, nest, leaves = argument
        if name in node.plain:
            # With the caller's own flag handed on, its two cases may be the same code.
            if self._graph.flags.get(name) is node.plain[name]:
                return self._arguments[name]()
            return None if node.plain[name] == leaves[0].default else self._any(node.plain[name])
        passed = dict(zip(node.passed, node.inputs, strict=True))
        if leaves[0].name not in passed:
            return None
        values = [passed[leaf.name] for leaf in leaves]
        return self._as_received(nest, values) or nests.built(
            nest, [*map(self._any, values)], self._file
        )

    def _as_received(self, nest: Nest, values: Sequence[Value]) -> ast.expr | None:
        """The containers that a call gave, if these are they."""
        if nest.is_leaf:
            return None
        binding = self._received.get((nest, *(self._bindings[value] for value in values)))
        return binding() if binding else None

    def _receive(self, node: Call, call: ast.expr, wishes: Mapping[Value, str]) -> None:
        nest = node.graph.nest
        assert nest
        layout = "{}" if nest.is_leaf else nests.unpacking(nest)
        if layout and not _depends_on_mode(node):
            targets = tuple(
                Variable(y.name or wishes.get(y, "hidden"), bool(y.name)) for y in node.outputs
            )
            self._bindings.update(zip(node.outputs, targets, strict=True))
            self._statements.append(
                Statement(call, targets, not nest.is_leaf, node.may_have_effect, layout=layout)
            )
            return
        holder = Variable("outputs")
        self._statements.append(Statement(call, (holder,), has_effect=node.may_have_effect))
        if _depends_on_mode(node):
            arguments = [expression(self._scope.access(node.layer)), holder()]
            outline = expression(nests.outline(nest, self._file))
            check = ast.Call(expression("iso.check_result"), [*arguments, outline], [])
            self._statements.append(Statement(check))
        self._bind(nest, node.outputs, holder, ())

    def _bind(
        self, nest: Nest, values: Sequence[Value], holder: Variable, keys: tuple[object, ...]
    ) -> None:
        binding = functools.partial(nests.subscripted, holder, keys)
        if nest.is_leaf:
            self._bindings[values[0]] = binding
            return
        rest = iter(values)
        for key, member in zip(nest.keys or range(len(nest.members)), nest.members, strict=True):
            self._bind(member, [next(rest) for _ in member.paths()], holder, (*keys, key))
        if values:
            self._received[nest, *(self._bindings[value] for value in values)] = binding


def _depends_on_mode(node: Call) -> bool:
    """Whether the callee gives other containers in its other mode, which it may be set to."""
    given = {**dict(zip(node.passed, node.inputs, strict=True)), **node.plain}
    absent = absent_from(node.method.parameters, given)
    graphs = (graph for variant, graph in node.method.graphs.items() if variant.absent == absent)
    return any(graph.nest != node.graph.nest for graph in graphs)
