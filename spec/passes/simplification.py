"""Rewrites of a graph. Each keeps its values, and leaves no node that nothing needs."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Apply, Constant, Graph, Load, Node, Value
from isolayer.spec.ir.shapes import TensorType, broadcast
from isolayer.spec.ops.elementwise.logic import LOGICAL_NOT, STOP_GRADIENT, WHERE
from isolayer.spec.ops.record import Op
from isolayer.spec.structure import structure_of


def simplify(graph: Graph) -> None:
    drop_dead_nodes(graph)
    guard_untaken_branches(graph)


def drop_dead_nodes(graph: Graph) -> None:
    graph.nodes = live_nodes(graph.nodes, graph.results)


def live_nodes(nodes: Sequence[Node], results: Sequence[Value]) -> list[Node]:
    needed = set(results)
    kept = []
    for node in reversed(nodes):
        if node.may_have_effect or needed.intersection(node.outputs):
            kept.append(node)
            needed.update(x for x in node.inputs if isinstance(x, Value))
    return kept[::-1]


def guard_untaken_branches(graph: Graph) -> None:
    """Keeps `0 * inf` in a branch that `where` did not take from reaching any gradient.

    The elementwise expression that feeds the branch is computed from
    `where(taken, x, stop_gradient(x))` in place of each input `x`.
    """
    guarded: set[tuple[Node, int]] = set()
    while found := _next_unguarded(graph, guarded):
        where, position, region = found
        guarded.add((where, position))
        at = graph.nodes.index(where)
        graph.nodes[at:at] = _Guard(graph, where, position, guarded).rebuild(region)
        drop_dead_nodes(graph)


def _next_unguarded(
    graph: Graph, guarded: set[tuple[Node, int]]
) -> tuple[Apply, int, list[Apply]] | None:
    uses = _gradient_uses(graph)
    producers = {node.outputs[0]: node for node in graph.nodes if _is_elementwise(node)}
    order = {node: index for index, node in enumerate(graph.nodes)}
    wheres = [node for node in graph.nodes if isinstance(node, Apply) and node.op is WHERE]
    by_condition = defaultdict(list)  # such as those for the two parts of a complex value
    for where in wheres:
        by_condition[where.inputs[0]].append(where)
    for where in wheres:
        for position in (1, 2):
            if (where, position) in guarded:
                continue
            region = _region([where], position, uses, producers)
            if len(twins := by_condition[where.inputs[0]]) > 1:
                shared = _region(twins, position, uses, producers)
                region = _leading_to(where.inputs[position], shared, producers)
            if any(map(_may_have_infinite_slope, region)):
                return where, position, sorted(region, key=order.__getitem__)
            guarded.add((where, position))
    return None


def _is_elementwise(node: Node) -> bool:
    return isinstance(node, Apply) and node.op.elementwise and any(node.op.pullbacks)


def _may_have_infinite_slope(node: Apply) -> bool:
    return node.op.is_singular(*node.inputs, **node.attributes)


def _gradient_uses(graph: Graph) -> dict[Value, set[tuple[Node | None, int]]]:
    """For each value, the operand positions through which a gradient comes back to it."""
    uses: dict[Value, set[tuple[Node | None, int]]] = defaultdict(set)
    for value in graph.results:
        uses[value].add((None, 0))
    for node in graph.nodes:
        for position, x in enumerate(node.inputs):
            if isinstance(x, Value) and (
                not isinstance(node, Apply) or node.op.pullbacks[position]
            ):
                uses[x].add((node, position))
    return uses


def _leading_to(value: Any, region: set[Apply], producers: dict[Value, Any]) -> set[Apply]:
    found: set[Apply] = set()
    pending = [value]
    while pending:
        node = producers.get(x) if isinstance(x := pending.pop(), Value) else None
        if node in region and node not in found:
            found.add(node)
            pending += [x for x, back in zip(node.inputs, node.op.pullbacks, strict=True) if back]
    return found


def _region(
    wheres: Sequence[Apply],
    position: int,
    uses: dict[Value, set[tuple[Node | None, int]]],
    producers: dict[Value, Any],
) -> set[Apply]:
    """The elementwise nodes whose gradient comes only from this branch of `wheres`."""
    region: set[Apply] = set()
    inside: set[tuple[Node | None, int]] = {(where, position) for where in wheres}
    pending = [where.inputs[position] for where in wheres]
    while pending:
        value = pending.pop()
        node = producers.get(value) if isinstance(value, Value) else None
        if node and node not in region and uses[value] <= inside and _is_float(value):
            region.add(node)
            inside.update((node, index) for index in range(len(node.inputs)))
            pending += [x for x, back in zip(node.inputs, node.op.pullbacks, strict=True) if back]
    return region


def _is_float(value: Any) -> bool:
    return isinstance(value, Value) and dtypes.is_float(value.type.dtype)


class _Guard:
    def __init__(
        self, graph: Graph, where: Apply, position: int, guarded: set[tuple[Node, int]]
    ) -> None:
        self._where, self._position, self._guarded = where, position, guarded
        self._nodes: list[Node] = []
        self._varying = _values_with_gradients(graph)

    def rebuild(self, region: list[Apply]) -> list[Node]:
        """A copy of the region on guarded inputs, which the `where` then reads."""
        taken = self._where.inputs[0]
        if self._position == 2:
            taken = self._add(LOGICAL_NOT, (taken,), dtypes.BOOL)
        new: dict[Value, Value] = {}
        for node in region:
            for x, back in zip(node.inputs, node.op.pullbacks, strict=True):
                if back and _is_float(x) and x not in new and x in self._varying:
                    stopped = self._add(STOP_GRADIENT, (x,), x.type.dtype)
                    new[x] = self._add(WHERE, (taken, x, stopped), x.type.dtype)
            [old] = node.outputs
            inputs = tuple(new.get(x, x) if isinstance(x, Value) else x for x in node.inputs)
            new[old] = self._add(node.op, inputs, old.type.dtype, node)
        self._where.inputs = tuple(
            new[x] if position == self._position else x
            for position, x in enumerate(self._where.inputs)
        )
        return self._nodes

    def _add(self, op: Op, inputs: tuple[Any, ...], dtype: str, like: Apply | None = None) -> Value:
        shapes = [x.type.shape for x in inputs if isinstance(x, Value)]
        output = Value(TensorType(functools.reduce(broadcast, shapes), dtype))
        if like:
            output.name = like.outputs[0].name
            node = dataclasses.replace(like, inputs=inputs, outputs=(output,))
        else:
            node = Apply(inputs, (output,), self._where.line, op, {})
        # A `where` in the region has had its own turn, since it comes earlier in the graph.
        self._guarded.update({(node, 1), (node, 2)})
        self._nodes.append(node)
        return output


def _values_with_gradients(graph: Graph) -> set[Value]:
    """Values that depend on an input or a trainable."""
    varying = {*graph.inputs.values(), *graph.outer_values()}
    for node in graph.nodes:
        if isinstance(node, Apply):
            pairs = zip(node.inputs, node.op.pullbacks, strict=True)
            varies = any(back and isinstance(x, Value) and x in varying for x, back in pairs)
        elif isinstance(node, Load):
            varies = structure_of(node.layer).arrays[node.field].role == "trainable"
        else:
            varies = not isinstance(node, Constant)
        if varies:
            varying.update(filter(_is_float, node.outputs))
    return varying
