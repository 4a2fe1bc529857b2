"""Finds segment ops of gathered rows, which one kernel does without holding those rows.

The rows of a sum may be masked by `where`, and multiplied by weights for each edge, or for each
edge and head. Those of a softmax are graph attention's, `leaky_relu(a[sources] + b[targets])`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from isolayer.spec.errors import Line
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Apply, ControlFlow, Fused, Graph, Node, Program, Value
from isolayer.spec.ir.shapes import Dims, TensorType, group_index, same_shape
from isolayer.spec.ir.sizes import Axes, Dim, Extent, Size, same
from isolayer.spec.ops.creation import FULL
from isolayer.spec.ops.elementwise.arithmetic import ADD, MULTIPLY
from isolayer.spec.ops.elementwise.logic import STOP_GRADIENT, WHERE
from isolayer.spec.ops.fused_ops import FusedOp
from isolayer.spec.ops.indexing import GATHER
from isolayer.spec.ops.manipulation import RESHAPE
from isolayer.spec.ops.nn.activations import LEAKY_RELU
from isolayer.spec.ops.nn.segments import EDGE_SOFTMAX, GATHER_SUM, SEGMENT_SOFTMAX, SEGMENT_SUM
from isolayer.spec.ops.record import ASTYPE, Op
from isolayer.spec.ops.scatters import ADD_AT
from isolayer.spec.passes.queries import graphs_of, is_apply
from isolayer.spec.passes.simplification import drop_dead_nodes

_Record: TypeAlias = Callable[[Fused, dict[str, Any]], Fused]  # a node's op, on other arguments


class _Gather(NamedTuple):
    table: Value
    indices: Value
    fill: float | None  # None if the indices are known to be in range


def fuse_segments(program: Program, record: _Record) -> None:
    for _, graph in graphs_of(program):
        steps = [
            b for node in graph.all_nodes() if isinstance(node, ControlFlow) for b in node.bodies
        ]
        for each in (graph, *steps):
            _Rewriter(each, record).rewrite()


def _spans(shape: Dims, whole: Dims) -> int | None:
    """If it has the first few sizes of `whole`, and then only 1s: how many it has."""
    if len(shape) != len(whole) or group_index(shape) != group_index(whole):
        return None
    count = max((at + 1 for at, size in enumerate(shape) if not same(size, 1)), default=1)
    pairs = zip(shape[:count], whole, strict=False)
    return None if any(same(own, 1) and not same(size, 1) for own, size in pairs) else count


def _is_weight(x: Any, whole: Dims) -> bool:
    """One with an entry for each feature would itself be what the kernel avoids."""
    count = _spans(x.type.shape, whole) if isinstance(x, Value) else None
    return count is not None and group_index(whole) is None and count < max(len(whole), 2)


def _with_result(node: Fused, result: Value) -> Fused:
    own = node.outputs
    for each in [node, *node.body.all_nodes()]:
        if each.outputs == own:
            each.outputs = (result,)
            for body in each.bodies:
                body.results = (result,)
    return node


class _Rewriter:
    def __init__(self, graph: Graph, record: _Record) -> None:
        self._graph, self._record = graph, record
        self._producers = {value: node for node in graph.nodes for value in node.outputs}

    def rewrite(self) -> None:
        found = {node: self._as_sum(node) or self._as_softmax(node) for node in self._graph.nodes}
        if any(found.values()):
            self._graph.nodes = [new for old in found for new in found[old] or [old]]
            drop_dead_nodes(self._graph)

    def _made_by(self, x: Any, op: Op) -> Any:
        node = self._producers.get(x) if isinstance(x, Value) else None
        return node if is_apply(node, op) else None

    def _unwidened(self, x: Value) -> Value:
        cast = self._made_by(x, ASTYPE)
        widens = cast and (cast.inputs[0].type.dtype, x.type.dtype) == (dtypes.FLOAT, dtypes.WIDE)
        return cast.inputs[0] if widens else x

    def _sum_in(self, node: Node) -> tuple[Value, Value, Extent] | None:
        """The terms, the ids and their count."""
        if isinstance(node, Fused) and node.op is SEGMENT_SUM:
            return node.arguments["x"], node.arguments["ids"], node.arguments["count"]
        if not is_apply(node, ADD_AT):
            return None
        start, ids, terms = node.inputs
        filled = self._made_by(self._unwidened(start), FULL)
        if filled is None or filled.attributes["value"] != 0:
            return None
        return self._unwidened(terms), ids, _rows_of(start)

    def _factors(self, x: Any, mask: Value | None) -> Iterator[Any]:
        """Without the guards that a masked product got: the kernel's gradients need none."""
        if product := self._made_by(x, MULTIPLY):
            for factor in product.inputs:
                yield from self._factors(factor, mask)
            return
        flags, value, other = guard.inputs if (guard := self._made_by(x, WHERE)) else (x, x, None)
        stop = self._made_by(other, STOP_GRADIENT)
        if flags is mask and stop and stop.inputs[0] is value:
            yield from self._factors(value, mask)
        else:
            yield x

    def _gather_of(self, x: Any, whole: Dims) -> _Gather | None:
        """If `x` has that shape, and is rows that a vector has taken from a table."""
        node = self._producers.get(x) if isinstance(x, Value) else None
        if isinstance(node, Fused) and node.op.name == "take_or_fill":
            options = node.arguments
        elif isinstance(node, Apply) and node.op is GATHER:
            options = {**node.attributes, "fill": None}
        else:
            return None
        (table, sources), shape = node.inputs, x.type.shape
        is_vector = len(sources.type.shape) == 1 and group_index(sources.type.shape) is None
        is_first = options["axis"] == 0 or (options["axis"], group_index(shape)) == (
            -len(shape),
            None,
        )
        is_whole = _spans(shape, whole) == _spans(whole, whole)
        if not (is_vector and is_first and is_whole and dtypes.is_float(x.type.dtype)):
            return None
        return _Gather(table, sources, options["fill"])

    def _in_place_of(self, old: Node, op: FusedOp, **arguments: Any) -> Fused:
        new = self._record(Fused((), (), old.line, op, {}, Graph()), arguments)
        return _with_result(new, old.outputs[0])

    def _as_sum(self, total: Node) -> list[Node] | None:
        if not (parts := self._sum_in(total)):
            return None
        (terms, ids, count), whole, mask = parts, parts[0].type.shape, None
        if (masking := self._made_by(terms, WHERE)) and _is_zero(masking.inputs[2]):
            mask, terms, _ = masking.inputs
            if _spans(mask.type.shape, whole) != 1:
                return None
        factors = [*self._factors(terms, mask)]
        at = next((at for at, x in enumerate(factors) if self._gather_of(x, whole)), None)
        gather = None if at is None else self._gather_of(factors.pop(at), whole)
        if not gather or not all(_is_weight(x, whole) for x in factors):
            return None

        new = _Nodes(total.line)
        if mask:
            ids = new.add(WHERE, ids.type, new.as_shape(mask, ids.type.shape), ids, count)
        weights = functools.reduce(new.product, factors) if factors else None
        arrays = {"x": gather.table, "sources": gather.indices, "ids": ids, "weights": weights}
        fused = self._in_place_of(total, GATHER_SUM, **arrays, count=count, fill=gather.fill or 0.0)
        return [*new.nodes, fused]

    def _as_softmax(self, softmax: Node) -> list[Node] | None:
        if not (isinstance(softmax, Fused) and softmax.op is SEGMENT_SOFTMAX):
            return None
        x, ids, count = (softmax.arguments[name] for name in ("x", "ids", "count"))
        flattening = self._made_by(x, RESHAPE)
        scores = flattening.inputs[0] if flattening else x
        activation = self._made_by(scores, LEAKY_RELU)
        if not (activation and (total := self._made_by(activation.inputs[0], ADD))):
            return None
        first, second = (self._gather_of(term, scores.type.shape) for term in total.inputs)
        if not (first and second and same(scores.type.shape[0], x.type.shape[0])):
            return None
        fills = {repr(each.fill): each.fill for each in (first, second) if each.fill is not None}
        if len(fills) > 1:
            return None

        new = _Nodes(softmax.line)
        a, b = (
            new.as_shape(each.table, (_rows_of(each.table), x.type.shape[1]))
            for each in (first, second)
        )
        arrays = {"a": a, "sources": first.indices, "b": b, "targets": second.indices, "ids": ids}
        options = {"count": count, "fill": next(iter(fills.values()), 0.0), **activation.attributes}
        return [*new.nodes, self._in_place_of(softmax, EDGE_SOFTMAX, **arrays, **options)]


def _rows_of(x: Value) -> Extent:
    """Its first size, which may still be inside a `...`."""
    first = x.type.shape[0]
    return Size.of(Dim(first.argument, first.front)) if isinstance(first, Axes) else first


def _is_zero(x: Any) -> bool:
    return isinstance(x, int | float) and x == 0


class _Nodes:
    def __init__(self, line: Line | None) -> None:
        self.nodes, self._line = list[Node](), line

    def add(self, op: Op, type: TensorType, *inputs: Any, **attributes: Any) -> Value:
        self.nodes.append(Apply(inputs, (Value(type),), self._line, op, attributes))
        return self.nodes[-1].outputs[0]

    def as_shape(self, x: Value, shape: Dims) -> Value:
        if same_shape(x.type.shape, shape):
            return x
        return self.add(RESHAPE, TensorType(shape, x.type.dtype), x, shape=shape)

    def product(self, a: Value, b: Value) -> Value:
        shape = tuple(
            m if same(n, 1) else n for n, m in zip(a.type.shape, b.type.shape, strict=True)
        )
        return self.add(MULTIPLY, TensorType(shape, a.type.dtype), a, b)
