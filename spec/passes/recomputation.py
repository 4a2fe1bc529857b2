"""Which reads and assignments keep a call from being repeated, as activation checkpointing does."""

import weakref
from collections.abc import Iterator, Sequence

from isolayer.spec.ir.graph import Fused, Graph, Load, Node, Program, Store, Value

_FOUND: weakref.WeakKeyDictionary[Program, set[Node]] = weakref.WeakKeyDictionary()


def unrepeatable(program: Program) -> set[Node]:
    """The stores of a buffer that a result depends on in the same mode, and the loads beside them.

    A running mean has none: while training, only its own update reads it.
    """
    if program not in _FOUND:
        graphs = [
            (variant.training, graph)
            for methods in program.methods.values()
            for method in methods.values()
            for variant, graph in method.graphs.items()
        ]

        def place(node: Load | Store) -> tuple[object, str]:  # twins may share one node
            return program.twins.get(node.layer, node.layer), node.field

        read = {(mode, place(node)) for mode, graph in graphs for node in _loads_for(graph)}
        found = _FOUND[program] = set()
        for mode, graph in graphs:
            uses = [node for node in graph.nodes if isinstance(node, Load | Store)]
            stored = {(mode, place(n)) for n in uses if isinstance(n, Store)} & read
            found.update(node for node in uses if (mode, place(node)) in stored)
    return _FOUND[program]


def _loads_for(graph: Graph) -> Iterator[Load]:
    """Those that the results depend on."""
    needed = set(graph.results)
    for node in reversed(list(_unfused(graph.nodes))):
        if needed.intersection(node.outputs):
            needed.update(x for x in node.inputs if isinstance(x, Value))
            if isinstance(node, Load):
                yield node


def _unfused(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from _unfused(node.body.nodes) if isinstance(node, Fused) else [node]
