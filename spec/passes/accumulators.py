"""Finds running sums and averages, and keeps them in at least float32.

In 16 bits a small step rounds to nothing: a bfloat16 count stops at 256. Such a buffer is stored
and updated in the wide dtype. What a method computes from it is rounded to the model's float once
it has met the method's other values.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import (
    Apply,
    Call,
    Cond,
    Fused,
    Graph,
    Load,
    Loop,
    Node,
    Program,
    Store,
    Value,
)
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.layer import Layer
from isolayer.spec.ops.record import ASTYPE
from isolayer.spec.passes.queries import graphs_of
from isolayer.spec.passes.simplification import drop_dead_nodes
from isolayer.spec.structure import structure_of

_Steps: TypeAlias = set[Node | tuple[Loop | Cond, int]]  # nodes, and outputs of loops and branches
_Recording: TypeAlias = Callable[[Fused, dict[str, Any]], Fused]
_SUMS = ("add", "subtract", "sum", "mean", "scatter_add", "logaddexp", "batch_norm")
_PICKS = ("dynamic_slice", "split_evenly", "take_or_fill")  # fused ops that give entries of `x`
# The arguments of these fused ops that may be wider than the rest.
_STATISTICS = {"batch_norm": ("running_mean", "running_var"), "standardize": ("centre", "variance")}


def summing_methods(program: Program) -> set[tuple[Layer, str]]:
    """Those that a running sum passes through. They take the model's float, so must be inlined."""
    steps = (step for _, steps in _sums(program) for step in steps)
    return {(step.layer, step.method.name) for step in steps if isinstance(step, Call)}


def stored_dtype(program: Program, layer: Layer, field: str) -> str:
    if (layer, field) in program.accumulators:
        return dtypes.WIDE
    return structure_of(layer).arrays[field].dtype


def widen_accumulators(program: Program, fused_again: _Recording) -> None:
    updates: _Steps = set()
    for store, steps in _sums(program):
        program.accumulators.add((store.layer, store.field))
        updates |= steps
    for _, graph in graphs_of(program) if program.accumulators else ():
        _Widening(program.accumulators, updates, fused_again).rewrite(graph)


def _name(node: Any) -> str | None:
    return node.op.name if isinstance(node, Apply | Fused) else None


def _values(parts: Any) -> set[Value]:
    return {x for x in parts if isinstance(x, Value) and dtypes.is_float(x.type.dtype)}


def _carried(node: Node) -> tuple[set[Value], set[Value]]:
    """The inputs whose entries an op carries into outputs one by one, and those outputs."""
    if isinstance(node, Fused) and node.op.name == "batch_norm":
        return _values(map(node.arguments.get, _STATISTICS["batch_norm"])), {*node.outputs[1:]}
    if isinstance(node, Fused) and node.op.name in _PICKS:
        return _values(node.inputs), _values(node.outputs)
    if type(node) is not Apply or node.op.is_users or node.op.plain:
        return set(), set()
    if node.op.elementwise or node.op.rounding == "exact" or node.op.name in _SUMS:
        return _values(node.inputs), _values(node.outputs)
    return set(), set()


def _routes(node: Node, old: set[Value]) -> Iterator[tuple[set[Value], set[Value], _Steps]]:
    """Each way through a node from some of these values: its start, its end and its inner steps."""
    if isinstance(node, Loop):
        inputs, results = [*node.step.inputs.values()], node.step.results
        first = {at for at in range(node.carries) if _values([node.inputs[at]]) & old}
        carries = set(first)
        for _ in range(node.carries):  # one carry may hand the value to another
            reached = _reached(node.step.nodes, {inputs[at] for at in carries})
            carries |= {at for at in range(node.carries) if results[at] in reached}
        if carries:
            ends = {inputs[at] for at in carries}, {results[at] for at in carries}
            steps = _between(node.step.nodes, *ends) | {(node, at) for at in carries}
            yield {node.inputs[at] for at in first}, {node.outputs[at] for at in carries}, steps
    elif isinstance(node, Cond):
        start = _values(node.inputs) & old
        for branch in node.bodies if start else ():
            reached = _reached(branch.nodes, start)
            for at, result in enumerate(branch.results):
                if result in reached:
                    steps = _between(branch.nodes, start, {result}) | {(node, at)}
                    yield start, {node.outputs[at]}, steps
    elif isinstance(node, Call):
        passed = zip(node.passed, node.inputs, strict=True)
        for name, x in ((name, x) for name, x in passed if _values([x]) & old):
            start = {node.graph.inputs[name]}
            reached = _reached(node.graph.nodes, start)
            for result, y in zip(node.graph.results, node.outputs, strict=True):
                if result in reached:
                    yield {x}, {y}, _between(node.graph.nodes, start, {result})
    elif (carried := _carried(node))[0] & old:
        yield carried[0] & old, carried[1], set()


def _reached(nodes: Sequence[Node], start: set[Value]) -> set[Value]:
    old = set(start)
    for node in nodes:
        old.update(*[outputs for _, outputs, _ in _routes(node, old)])
    return old


def _between(nodes: Sequence[Node], start: set[Value], end: set[Value]) -> _Steps:
    old, routes = set(start), []
    for node in nodes:
        for inputs, outputs, inner in [*_routes(node, old)]:
            routes.append((inputs, outputs, inner | {node}))
            old |= outputs
    needed, steps = old & end, set()
    for inputs, outputs, own in reversed(routes):
        if outputs & needed:
            steps |= own
            needed |= inputs
    return steps


def _sums(program: Program) -> Iterator[tuple[Store, _Steps]]:
    return (found for _, graph in graphs_of(program) for found in sums_in(graph))


def sums_in(graph: Graph) -> Iterator[tuple[Store, _Steps]]:
    """Each assignment that adds to a buffer, and the steps by which the old value reaches it."""
    for at, store in enumerate(graph.nodes):
        if not isinstance(store, Store) or store.inputs[0].type.dtype != dtypes.FLOAT:
            continue
        before, place = graph.nodes[:at], (store.layer, store.field)
        loads = [n for n in before if isinstance(n, Load) and (n.layer, n.field) == place]
        steps = _between(before, {load.outputs[0] for load in loads}, {*store.inputs})
        if any(_name(step) in _SUMS for step in steps):
            yield store, steps


class _Widening:
    def __init__(
        self, accumulators: set[tuple[Layer, str]], updates: _Steps, fused_again: _Recording
    ) -> None:
        self._fused_again = fused_again
        self._accumulators, self._updates = accumulators, updates
        self._nodes: list[Node] = []
        self._wide: dict[Value, Value] = {}

    def rewrite(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._node(node)
        graph.nodes = self._nodes
        drop_dead_nodes(graph)

    def _node(self, node: Node) -> None:
        if isinstance(node, Load | Store) and (node.layer, node.field) in self._accumulators:
            self._add_widened(node)
        elif isinstance(node, Fused) and node.op.name in _STATISTICS:
            self._add_norm(node)
        elif isinstance(node, Fused) and node in self._updates:
            self._add_pick(node)
        elif isinstance(node, Loop) and node in self._updates:
            self._add_loop(node)
        elif isinstance(node, Cond) and node in self._updates:
            self._add_cond(node)
        elif isinstance(node, Apply) and (node in self._updates or self._reads_wide(node)):
            self._add_step(node)
        else:
            self._nodes.append(node)

    def _reads_wide(self, node: Apply) -> bool:
        return node.op.elementwise and any(x in self._wide for x in _carried(node)[0])

    def _add_step(self, node: Apply) -> None:
        [result] = node.outputs
        is_own = node in self._updates or all(x in self._wide for x in _values(node.inputs))
        if result.type.dtype != dtypes.FLOAT:
            inputs = tuple(self._widened(x, node) for x in node.inputs)
            self._nodes.append(dataclasses.replace(node, inputs=inputs))
            return
        if node.op is ASTYPE:
            node = dataclasses.replace(node, attributes={"dtype": dtypes.WIDE})
        self._add_widened(node)
        if not is_own:  # it has met the method's other values, which stay narrow
            del self._wide[result]

    def _add_widened(self, node: Node) -> None:
        inputs = tuple(self._widened(x, node) for x in node.inputs)
        outputs = [*map(_twin, node.outputs)]
        self._nodes.append(dataclasses.replace(node, inputs=inputs, outputs=tuple(outputs)))
        for narrow, wide in zip(node.outputs, outputs, strict=True):
            self._narrow(wide, narrow, node)

    def _add_norm(self, node: Fused) -> None:
        names = _STATISTICS[node.op.name]
        if not any(node.arguments[name] in self._wide for name in names):
            self._nodes.append(node)
            return
        arguments = {**node.arguments, **{n: self._widened(node.arguments[n], node) for n in names}}
        new = self._fused_again(node, arguments)
        self._nodes.append(new)
        for old, result in zip(node.outputs, new.outputs, strict=True):
            result.name = old.name
            if result.type.dtype != old.type.dtype:
                self._narrow(result, old, node)
        _rename(new, new.outputs[0], node.outputs[0])

    def _add_pick(self, node: Fused) -> None:
        x = self._widened(node.arguments["x"], node)
        self._nodes.append(new := self._fused_again(node, {**node.arguments, "x": x}))
        for narrow, wide in zip(node.outputs, new.outputs, strict=True):
            self._narrow(wide, narrow, node)

    def _add_loop(self, node: Loop) -> None:
        carries = [at for at in range(node.carries) if (node, at) in self._updates]
        for body in node.bodies:
            self._widen_body(node, body, {}, carries, carries if body is node.step else [])
        inputs = [
            self._widened(x, node) if at in carries else x for at, x in enumerate(node.inputs)
        ]
        self._add_with_wide_outputs(node, inputs, carries)

    def _add_cond(self, node: Cond) -> None:
        sums = [at for at in range(len(node.outputs)) if (node, at) in self._updates]
        for branch in node.bodies:
            self._widen_body(node, branch, self._wide, [], sums)
        used = dict.fromkeys(x for branch in node.bodies for x in branch.outer_values())
        self._add_with_wide_outputs(node, [node.inputs[0], *used], sums)

    def _widen_body(
        self, node: Node, body: Graph, outer: dict[Value, Value], inputs: list[int], sums: list[int]
    ) -> None:
        inner = _Widening(self._accumulators, self._updates, self._fused_again)
        inner._wide |= outer
        for name in map(str, inputs):
            narrow = body.inputs[name]
            body.inputs[name] = _twin(narrow, narrow.name)
            inner._narrow(body.inputs[name], narrow, node)
        for each in body.nodes:
            inner._node(each)
        results = enumerate(body.results)
        body.results = tuple(inner._widened(y, node) if at in sums else y for at, y in results)
        body.nodes = inner._nodes
        drop_dead_nodes(body)

    def _add_with_wide_outputs(self, node: Node, inputs: list[Any], sums: list[int]) -> None:
        outputs = tuple(_twin(y) if at in sums else y for at, y in enumerate(node.outputs))
        self._nodes.append(dataclasses.replace(node, inputs=tuple(inputs), outputs=outputs))
        for at in sums:
            self._narrow(outputs[at], node.outputs[at], node)

    def _narrow(self, wide: Value, narrow: Value, node: Node) -> None:
        """For whatever else reads it. It is dropped if nothing does."""
        self._wide[narrow] = wide
        self._nodes.append(Apply((wide,), (narrow,), node.line, ASTYPE, {"dtype": dtypes.FLOAT}))

    def _widened(self, x: Any, node: Node) -> Any:
        if isinstance(x, Value) and x in self._wide:
            return self._wide[x]
        if not isinstance(x, Value) or x.type.dtype != dtypes.FLOAT:
            return x
        wide = _twin(x)
        self._nodes.append(Apply((x,), (wide,), node.line, ASTYPE, {"dtype": dtypes.WIDE}))
        return wide


def _twin(narrow: Value, name: str | None = None) -> Value:
    return Value(TensorType(narrow.type.shape, dtypes.WIDE), name)


def _rename(node: Fused, new: Value, old: Value) -> None:
    """Lets a fused op give the value that later nodes already read."""
    for each in [node, *node.body.nodes]:
        each.outputs = tuple(old if y is new else y for y in each.outputs)
    node.body.results = node.outputs
