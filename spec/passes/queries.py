"""Questions that each rewrite asks of a graph."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from isolayer.spec.ir.graph import Apply, Fused, Graph, Node, Program, Store, Value
from isolayer.spec.layer import Layer
from isolayer.spec.ops.linalg import MATMUL
from isolayer.spec.structure import first_paths


def graphs_of(program: Program) -> Iterator[tuple[Layer, Graph]]:
    """Each graph once, with the first layer that has it."""
    found: dict[Graph, Layer] = {}
    for layer, methods in program.methods.items():
        for method in methods.values():
            for graph in method.graphs.values():
                found.setdefault(graph, layer)
    return ((layer, graph) for graph, layer in found.items())


def stores_of(program: Program) -> Iterator[tuple[Layer, Store]]:
    """Each with the layer that it assigns, which is not the node's own if a twin was traced."""
    for layer, methods in program.methods.items():
        for method in methods.values():
            graphs = (graph for graph in dict.fromkeys(method.graphs.values()) if graph.has_effect)
            stores = [n for graph in graphs for n in graph.all_nodes() if isinstance(n, Store)]
            if stores:
                own = dict(zip(first_paths(method.layer or layer), first_paths(layer), strict=True))
                yield from ((own[store.layer], store) for store in stores)


def uses_in(graph: Graph) -> Counter[Value]:
    used = [*(x for node in graph.nodes for x in node.inputs), *graph.results]
    return Counter(x for x in used if isinstance(x, Value))


def is_apply(node: Node | None, op: Any) -> bool:
    return isinstance(node, Apply) and node.op is op


def matrix_of(node: Node) -> Value | None:
    """The matrix of fixed shape by which the node multiplies its first input, if it does."""
    if not (is_apply(node, MATMUL) or (isinstance(node, Fused) and node.op.name == "linear")):
        return None
    shape = node.inputs[1].type.shape
    return node.inputs[1] if len(shape) == 2 and all(isinstance(n, int) for n in shape) else None
