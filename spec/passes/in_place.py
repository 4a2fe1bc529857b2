"""Finds the assignments that give a buffer an update of itself, so that only the update is written.

The graph holds such an update as plain ops that copy the whole, and `Value.update` says what they
amount to. So no other pass knows of updates, and the printer applies this one last.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from isolayer.spec.ir.graph import Call, Load, Node, Program, Store, Update, Value
from isolayer.spec.layer import Layer
from isolayer.spec.passes.queries import graphs_of, stores_of
from isolayer.spec.passes.simplification import live_nodes

_FOUND: weakref.WeakKeyDictionary[Program, set[tuple[Layer, str]]] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Updated(Node):
    """An update as one node. With `is_done`, the base has the entries, and lacks their gradient."""

    update: Update
    is_done: bool = False


@dataclass(eq=False)
class StoreAt(Node):
    """Writes an update into the buffer, in place of `store`."""

    update: Update
    store: Store

    @property
    def has_effect(self) -> bool:
        return True


@dataclass(eq=False)
class Reload(Node):
    """The buffer just after it has been updated. `load` is the read of its old value."""

    load: Load


def touches(node: Node, field: str, kinds: Any = Load | Store) -> bool:
    """Whether it may read or assign a buffer of that name.

    A call may run a twin's graph, or that of the other mode.
    """
    if isinstance(node, StoreAt):
        return node.store.field == field
    if isinstance(node, Load | Store):
        return isinstance(node, kinds) and node.field == field
    inner = {*node.method.graphs.values()} if isinstance(node, Call) else node.bodies
    return any(touches(each, field, kinds) for graph in inner for each in graph.nodes)


def updated_buffers(program: Program) -> set[tuple[Layer, str]]:
    if program not in _FOUND:
        found = {
            store for _, graph in graphs_of(program) for *_, store in _self_updates(graph.nodes)
        }
        _FOUND[program] = {(layer, x.field) for layer, x in stores_of(program) if x in found}
    return _FOUND[program]


def _self_updates(nodes: Sequence[Node]) -> Iterator[tuple[Load, list[Value], Store]]:
    """Each with the values that lead from the buffer's current value to the assigned one."""
    producers = {value: at for at, node in enumerate(nodes) for value in node.outputs}
    for end, store in enumerate(nodes):
        if not isinstance(store, Store):
            continue
        steps, value = list[Value](), store.inputs[0]
        while value.update and _is_intact(value, producers):
            steps.insert(0, value)
            value = value.update.base
        load = nodes[producers[value]] if value in producers else None
        if not steps or not isinstance(load, Load):
            continue
        is_same = (load.layer, load.field) == (store.layer, store.field)
        between = nodes[producers[value] + 1 : end]
        if is_same and not any(touches(node, store.field, Store) for node in between):
            yield load, steps, store


def _is_intact(value: Value, producers: dict[Value, int]) -> bool:
    """Another pass may have widened what the update is made of."""
    assert value.update
    base, _, values = value.update
    return base in producers and value.type.dtype == base.type.dtype == values.type.dtype


def with_updates(nodes: Sequence[Node], results: Sequence[Value], in_place: bool) -> list[Node]:
    """Without `in_place` arrays are immutable, and the compiler sees to it that none is copied."""
    nodes = list(nodes)
    for load, steps, store in list(_self_updates(nodes)):
        known = {x for node in nodes for x in (*node.inputs, *node.outputs) if isinstance(x, Value)}
        if not known.issuperset(x for step in steps for x in _operands(step)):
            continue
        for step in steps:
            at = next(at for at, node in enumerate(nodes) if step in node.outputs)
            assert step.update
            inputs = step.update.base, *_operands(step)
            nodes[at] = Updated(inputs, (step,), nodes[at].line, step.update)
        nodes = live_nodes(nodes, results)
        if in_place:
            nodes = _written(nodes, results, load, steps, store)
    return nodes


def _operands(step: Value) -> tuple[Value, ...]:
    assert step.update
    return step.update.values, *(x for x in step.update.corner.values() if isinstance(x, Value))


def _written(
    nodes: list[Node], results: Sequence[Value], load: Load, steps: list[Value], store: Store
) -> list[Node]:
    writes: list[Node] = [
        StoreAt(_operands(step), (), store.line, step.update, store)
        for step in steps
        if step.update
    ]
    last, end = steps[-1], nodes.index(store)
    others = [node for node in nodes if node is not store]
    readers = [at for at, node in enumerate(others) if _is_among(last, node.inputs)]
    # What reads the new value reads the buffer, which must therefore be written by then.
    first = min([end, *readers])
    is_read = readers or last in results
    if not is_read or len(steps) > 1 or any(touches(x, store.field) for x in others[first:end]):
        return live_nodes([*others[:end], *writes, *others[end:]], results)
    assert last.update
    stored = Value(last.type, last.name or store.field)
    inputs, update = (stored, *_operands(last)), last.update._replace(base=stored)
    writes += [
        Reload((), (stored,), store.line, load),
        Updated(inputs, (last,), store.line, update, is_done=True),
    ]
    earlier = [node for node in others[:first] if last not in node.outputs]
    return live_nodes([*earlier, *writes, *others[first:]], results)


def _is_among(value: Value, inputs: Iterable[Any]) -> bool:
    return any(x is value for x in inputs)
