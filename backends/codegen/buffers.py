"""Prints the updates of a buffer that are written in place, and the reads of such a buffer.

Where a framework's arrays are mutable, a read borrows the buffer. It is copied only where it
would outlive a write: in a later statement, in autograd's hands, or as a result.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence

from isolayer.backends.codegen.aliases import aliases_in
from isolayer.backends.codegen.calls import Calls
from isolayer.backends.codegen.expressions import Names
from isolayer.backends.codegen.scope import FileScope, LayerScope
from isolayer.backends.codegen.statements import Statement, Variable
from isolayer.backends.codegen.syntax import expression, fill
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Apply, Fused, Graph, Load, Node, Store, Update, Value
from isolayer.spec.passes.in_place import StoreAt, Updated, touches
from isolayer.spec.passes.recomputation import unrepeatable

# Inductor drops a clone, and these where they change nothing. A result could then be the buffer.
_MAY_DO_NOTHING = {"add", "concat", "divide", "multiply", "pow", "subtract"}


def _call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(expression(f"iso.{function}"), [*arguments], [])


class Buffers(Calls):
    def __init__(
        self, graph: Graph, arguments: Names, file: FileScope, scope: LayerScope | None
    ) -> None:
        super().__init__(graph, arguments, file, scope)
        self._fields: set[Value] = set()  # and their views
        self._borrowed: dict[Value, str] = {}  # each with the name of its buffer
        self._fenced: set[Value] = set()  # what a compiler might reduce to one of those

    def _field(self, node: Load | Store) -> ast.expr:
        return expression(f"{self._scope.access(node.layer)}.{node.field}")

    def _layer_if_once(self, node: Load | Store) -> list[ast.expr]:
        is_once = self._dialect.assign_once and node in unrepeatable(self._scope.program)
        return [expression(self._scope.access(node.layer))] if is_once else []

    def _parts(self, update: Update) -> list[ast.expr]:
        axes = sorted(update.corner)
        corner = ast.Dict([*map(self._any, axes)], [self._any(update.corner[i]) for i in axes])
        return [corner, self._any(update.values)]

    def _store_at(self, node: StoreAt) -> None:
        arguments = self._field(node.store), *self._parts(node.update)
        call = _call("assign_at", *arguments, *self._layer_if_once(node.store))
        self._statements.append(Statement(call, has_effect=True))

    def _updated(self, node: Updated) -> ast.expr:
        function = "holding" if node.is_done else "updated"
        return _call(function, self._any(node.update.base), *self._parts(node.update))

    def _borrow(self, load: Load, value: Value) -> None:
        self._rebind(
            value, _call("borrow", self._field(load), *self._layer_if_once(load)), load.field
        )
        self._borrowed[value] = load.field
        self._fenced.add(value)
        self._fields.add(value)

    def _rebind(self, value: Value, code: ast.expr, name: str) -> None:
        variable = self._bindings[value] = Variable(value.name or name, bool(value.name))
        self._statements.append(Statement(code, (variable,)))

    def _protect(self, node: Node, nodes: Sequence[Node], at: int) -> None:
        """Comes before a node of the method, and copies what that would spoil or keep."""
        if not self._borrowed:
            return
        if node.may_have_effect:
            live = {x for each in nodes[at:] for x in each.inputs if isinstance(x, Value)}
            live.update(self._graph.results)
            for value, field in list(self._borrowed.items()):
                if value in live and touches(node, field, Store):
                    copy = fill(self._dialect.read_as_result, {"field": self._bindings[value]})
                    self._rebind(value, copy, field)
                    del self._borrowed[value]
                    self._fields.discard(value)
        operands = [*dict.fromkeys(x for x in node.inputs if isinstance(x, Value))]
        if isinstance(node, StoreAt | Store | Updated):
            return
        for value in filter(self._borrowed.__contains__, operands):
            others = [x for x in operands if x is not value and dtypes.is_float(x.type.dtype)]
            if others or not isinstance(node, Apply | Fused):
                known = others if isinstance(node, Apply | Fused) else []
                code = _call("lent", *map(self._any, [value, *known]))
                self._rebind(value, code, self._borrowed[value])

    def _follow_views(self, node: Node) -> None:
        view_ops = self._dialect.view_ops
        for source in [x for x in node.inputs if isinstance(x, Value) and x in self._borrowed]:
            views = aliases_in(node, {source}, view_ops)
            self._borrowed |= dict.fromkeys(views, self._borrowed[source])
        self._fields |= aliases_in(node, self._fields, view_ops)
        self._fenced |= aliases_in(node, self._fenced, view_ops | _MAY_DO_NOTHING)
