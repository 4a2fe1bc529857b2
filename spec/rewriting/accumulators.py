"""Finds running sums and averages, and keeps them in at least float32.

In 16 bits a small step rounds to nothing: a bfloat16 count stops at 256. Such a buffer is stored
and updated in the wide dtype. What a method computes from it is rounded to the model's float once
it has met the method's other values.
"""

import dataclasses
from typing import Any

from isolayer.spec import dtypes
from isolayer.spec.context import entered
from isolayer.spec.graph import Apply, Fused, Graph, Load, Node, Program, Store, Value
from isolayer.spec.layer import Layer
from isolayer.spec.ops.record import ASTYPE
from isolayer.spec.passes import drop_dead_nodes
from isolayer.spec.recorder import Recorder
from isolayer.spec.rewriting.matching import graphs_of
from isolayer.spec.shapes import TensorType
from isolayer.spec.tensor import Tensor

_SUMS = ("add", "subtract", "sum", "mean", "scatter_add", "logaddexp", "batch_norm")
# The arguments of these fused ops that may be wider than the rest.
_STATISTICS = {"batch_norm": ("running_mean", "running_var"), "standardize": ("centre", "variance")}


def widen_accumulators(program: Program) -> None:
    graphs = [graph for _, graph in graphs_of(program)]
    updates: set[Node] = set()
    for graph in graphs:
        for store in [node for node in graph.nodes if isinstance(node, Store)]:
            steps = _steps(graph, store)
            if any(_name(step) in _SUMS for step in steps):
                program.accumulators.add((store.layer, store.field))
                updates |= steps
    for graph in graphs if program.accumulators else ():
        _Widening(program.accumulators, updates).rewrite(graph)


def _name(node: Node) -> str | None:
    return node.op.name if isinstance(node, Apply | Fused) else None


def _values(parts: Any) -> set[Value]:
    return {x for x in parts if isinstance(x, Value) and dtypes.is_float(x.type.dtype)}


def _carried(node: Node) -> tuple[set[Value], set[Value]]:
    """The inputs whose entries an op carries into outputs one by one, and those outputs."""
    if isinstance(node, Fused) and node.op.name == "batch_norm":
        return _values(map(node.arguments.get, _STATISTICS["batch_norm"])), {*node.outputs[1:]}
    if type(node) is not Apply or node.op.is_users or node.op.plain:
        return set(), set()
    if node.op.elementwise or node.op.rounding == "exact" or node.op.name in _SUMS:
        return _values(node.inputs), _values(node.outputs)
    return set(), set()


def _steps(graph: Graph, store: Store) -> set[Node]:
    """The ops by which a buffer's old value reaches its new one."""
    if store.inputs[0].type.dtype != dtypes.FLOAT:
        return set()
    before = graph.nodes[: graph.nodes.index(store)]
    old: set[Value] = set()
    for node in before:
        inputs, outputs = _carried(node)
        if isinstance(node, Load) and (node.layer, node.field) == (store.layer, store.field):
            old.update(node.outputs)
        elif inputs & old:
            old |= outputs
    needed, steps = old & _values(store.inputs), set()
    for node in reversed(before):
        inputs, outputs = _carried(node)
        if outputs & needed:
            steps.add(node)
            needed |= inputs & old
    return steps


class _Widening:
    def __init__(self, accumulators: set[tuple[Layer, str]], updates: set[Node]) -> None:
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
        outputs = [Value(TensorType(y.type.shape, dtypes.WIDE)) for y in node.outputs]
        self._nodes.append(dataclasses.replace(node, inputs=inputs, outputs=tuple(outputs)))
        for narrow, wide in zip(node.outputs, outputs, strict=True):
            self._narrow(wide, narrow, node)

    def _add_norm(self, node: Fused) -> None:
        names = _STATISTICS[node.op.name]
        if not any(node.arguments[name] in self._wide for name in names):
            self._nodes.append(node)
            return
        arguments = {**node.arguments, **{n: self._widened(node.arguments[n], node) for n in names}}
        new = _fused_again(node, arguments)
        self._nodes.append(new)
        for old, result in zip(node.outputs, new.outputs, strict=True):
            result.name = old.name
            if result.type.dtype != old.type.dtype:
                self._narrow(result, old, node)
        _rename(new, new.outputs[0], node.outputs[0])

    def _narrow(self, wide: Value, narrow: Value, node: Node) -> None:
        """For whatever else reads it. It is dropped if nothing does."""
        self._wide[narrow] = wide
        self._nodes.append(Apply((wide,), (narrow,), node.line, ASTYPE, {"dtype": dtypes.FLOAT}))

    def _widened(self, x: Any, node: Node) -> Any:
        if isinstance(x, Value) and x in self._wide:
            return self._wide[x]
        if not isinstance(x, Value) or x.type.dtype != dtypes.FLOAT:
            return x
        wide = Value(TensorType(x.type.shape, dtypes.WIDE))
        self._nodes.append(Apply((x,), (wide,), node.line, ASTYPE, {"dtype": dtypes.WIDE}))
        return wide


def _fused_again(node: Fused, arguments: dict[str, Any]) -> Any:
    recorder = Recorder()
    given = {
        k: Tensor(recorder, x.type, x) if isinstance(x, Value) else x for k, x in arguments.items()
    }
    with entered(recorder):
        recorder.fuse(node.op, given)
    fused = recorder.graph.nodes[-1]
    for each in [fused, *fused.bodies[0].nodes]:
        each.line = node.line
    return fused


def _rename(node: Fused, new: Value, old: Value) -> None:
    """Lets a fused op give the value that later nodes already read."""
    for each in [node, *node.body.nodes]:
        each.outputs = tuple(old if y is new else y for y in each.outputs)
    node.body.results = node.outputs
