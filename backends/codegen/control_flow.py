"""Prints the nodes that hold graphs, such as loops and branches, with nested functions."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Sequence

from isolayer.backends.codegen.buffers import Buffers
from isolayer.backends.codegen.statements import Function, Statement, Variable
from isolayer.backends.codegen.syntax import expression
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import (
    AssociativeScan,
    Call,
    Cond,
    CustomGradient,
    Graph,
    Loop,
    Node,
    Scan,
    Value,
    While,
)


class NestedGraphs(Buffers, ABC):
    _wishes: dict[Value, str]  # names for values that the spec gave none

    @abstractmethod
    def _run(self, graph: Graph) -> None:
        """Adds a statement for each node, and one that returns the results."""

    def _function(
        self,
        name: str,
        graph: Graph,
        wishes: Sequence[str],
        passed: Sequence[Value] = (),
        first_as: str | None = None,
    ) -> Function:
        """`passed` are outer values that it takes as further arguments, and does not capture.

        Sizes may refer to its first argument by the name `first_as`.
        """
        outer = self._statements, self._bindings, self._atoms
        values = [*graph.inputs.values(), *passed]
        wishes = [*wishes, *["constant"] * len(passed)]
        arguments = [Variable(v.name or wish) for v, wish in zip(values, wishes, strict=True)]
        function = Function(Variable(name), arguments, [])
        self._statements, self._atoms = function.statements, dict(self._atoms)
        self._bindings = self._bindings | dict(zip(values, arguments, strict=True))
        self._arguments |= {first_as: arguments[0]} if first_as else {}
        self._run(graph)
        self._arguments.pop(first_as or "", None)
        self._statements, self._bindings, self._atoms = outer
        return function

    def _scan(self, node: Scan) -> None:
        count = len(node.step.inputs)
        wishes = ["carry" if index < node.carries else "row" for index in range(count)]
        self._name_carries(node, "carry")
        step = self._function("step", node.step, wishes)
        groups = node.inputs[: node.carries], node.inputs[node.carries : count]
        lists = [ast.List([*map(self._any, group)]) for group in groups]
        keywords = [ast.keyword("reverse", ast.Constant(True))] if node.reverse else []
        call = ast.Call(expression("iso.scan"), [step.variable(), *lists], keywords)
        self._define(node, call, "outputs", unpacks=True, functions=(step,))

    def _name_carries(self, node: Loop, fallback: str) -> None:
        for at, carry in enumerate([*node.step.inputs.values()][: node.carries]):
            self._wishes[node.step.results[at]] = carry.name or fallback
            self._wishes[node.outputs[at]] = carry.name or fallback

    def _while_loop(self, node: While) -> None:
        self._name_carries(node, "state")
        wishes = [x.name or "state" for x in node.step.inputs.values()]
        functions = (
            self._function("condition", node.condition, wishes),
            self._function("step", node.step, wishes),
        )
        state = ast.List([*map(self._any, node.inputs[: node.carries])])
        bound = (
            [] if node.max_steps is None else [ast.keyword("max_steps", self._any(node.max_steps))]
        )
        arguments = [*(function.variable() for function in functions), state]
        call = ast.Call(expression("iso.while_loop"), arguments, bound + self._uses(node.step))
        self._define(node, call, "state", unpacks=True, functions=functions)

    def _cond(self, node: Cond) -> None:
        functions = (
            self._function("if_true", node.if_true, []),
            self._function("if_false", node.if_false, []),
        )
        arguments = [self._any(node.inputs[0]), *(function.variable() for function in functions)]
        call = ast.Call(expression("iso.cond"), arguments, self._uses(*node.bodies))
        self._define(node, call, "chosen", unpacks=True, functions=functions)

    def _uses(self, *bodies: Graph) -> list[ast.keyword]:
        """The tensors and layers that should get a gradient of 0 if their code does not run."""
        values = dict.fromkeys(x for body in bodies for x in body.outer_values())
        calls = (node for body in bodies for node in body.all_nodes() if isinstance(node, Call))
        used = [self._any(x) for x in values if dtypes.is_float(x.type.dtype)]
        used += map(expression, dict.fromkeys(self._scope.access(call.layer) for call in calls))
        is_needed = used and self._dialect.records_only_what_runs
        return [ast.keyword("uses", ast.List(used))] if is_needed else []

    def _associative_scan(self, node: AssociativeScan) -> None:
        count = len(node.outputs)
        wishes = ["earlier"] * count + ["later"] * count
        combine = self._function("combine", node.combine, wishes, first_as=node.argument)
        arguments = [combine.variable(), ast.List([*map(self._any, node.inputs[:count])])]
        axis = [ast.keyword("axis", self._any(node.axis))] if node.axis else []
        call = ast.Call(expression("iso.associative_scan"), arguments, axis)
        self._define(node, call, "scanned", unpacks=True, functions=(combine,))

    def _custom_gradient(self, node: CustomGradient) -> None:
        wishes = ["operand"] * len(node.forward.inputs)
        passed = node.inputs[len(wishes) :]
        functions = (
            self._function(node.name, node.forward, wishes, passed),
            self._function(
                f"{node.name}_gradient", node.backward, ["upstream", "result", *wishes], passed
            ),
        )
        arguments = [*(function.variable() for function in functions), *map(self._any, node.inputs)]
        call = ast.Call(expression("iso.with_gradient"), arguments, [])
        self._define(node, call, "out", functions=functions)

    def _define(
        self,
        node: Node,
        value: ast.expr,
        fallback: str,
        unpacks: bool = False,
        functions: tuple[Function, ...] = (),
    ) -> None:
        targets = tuple(
            Variable(v.name or self._wishes.get(v, fallback), bool(v.name)) for v in node.outputs
        )
        self._bindings.update(zip(node.outputs, targets, strict=True))
        self._statements.append(
            Statement(value, targets, unpacks, node.may_have_effect, functions=functions)
        )
