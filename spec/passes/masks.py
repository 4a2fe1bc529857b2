"""Finds a product with a masked matrix, which one kernel does with its bias and activation."""

from typing import Any

from isolayer.spec.ir.graph import Apply, Fused, Graph, Node, Program, Value
from isolayer.spec.ops.elementwise.arithmetic import ADD
from isolayer.spec.ops.elementwise.logic import WHERE
from isolayer.spec.ops.manipulation import MOVEAXIS, PERMUTE
from isolayer.spec.ops.nn.sparse import ACTIVATIONS, MASKED_PRODUCT
from isolayer.spec.passes.queries import graphs_of, is_apply, matrix_of, uses_in
from isolayer.spec.passes.simplification import drop_dead_nodes


def fuse_masks(program: Program) -> None:
    for _, graph in graphs_of(program):
        # A bias and an activation do not follow the compute dtype, as the kernel does.
        _rewrite(graph, takes_followers=not program.compute)


def _has_shape(x: Any, shape: tuple[Any, ...]) -> bool:
    is_fixed = isinstance(x, Value) and all(isinstance(size, int) for size in x.type.shape)
    return is_fixed and x.type.shape == shape


def _is_masking(node: Node, shape: tuple[Any, ...]) -> bool:
    if not is_apply(node, WHERE):
        return False
    mask, weight, other = node.inputs
    is_zero = isinstance(other, int | float) and other == 0
    return is_zero and _has_shape(mask, shape) and _has_shape(weight, shape)


def _is_transposition(node: Node) -> bool:
    """Of a matrix."""
    if not isinstance(node, Apply):
        return False
    if node.op is MOVEAXIS:
        return (node.attributes["source"] - node.attributes["destination"]) % 2 == 1
    return node.op is PERMUTE and node.attributes["axes"][0] % 2 == 1


def _masking_of(matrix: Value | None, producers: dict[Value, Node]) -> list[Node]:
    """The nodes that mask it, and then perhaps transpose it."""
    if matrix not in producers:
        return []
    node = producers[matrix]
    if _is_masking(node, matrix.type.shape):
        return [node]
    first = producers.get(node.inputs[0]) if _is_transposition(node) else None
    return [first, node] if first and _is_masking(first, matrix.type.shape[::-1]) else []


def _rewrite(graph: Graph, takes_followers: bool) -> None:
    producers = {value: node for node in graph.nodes for value in node.outputs}
    uses = uses_in(graph)
    only_users = {
        x: node
        for node in graph.nodes
        for x in node.inputs
        if takes_followers and isinstance(x, Value) and uses[x] == 1
    }
    replaced: dict[Node, Node] = {}
    for product in graph.nodes:
        if before := _masking_of(matrix_of(product), producers):
            last, fused = _fused(before, product, only_users)
            replaced.setdefault(last, fused)
    if replaced:
        graph.nodes = [replaced.get(node, node) for node in graph.nodes]
        drop_dead_nodes(graph)


def _fused(before: list[Node], product: Node, only_users: dict[Value, Node]) -> tuple[Node, Fused]:
    """The last node that the kernel covers, and what stands in its place."""
    (mask, weight, _), (x, _, *bias), nodes = before[0].inputs, product.inputs, [product]
    after = only_users.get(product.outputs[0])
    if after and not bias and is_apply(after, ADD):
        others = [each for each in after.inputs if each is not product.outputs[0]]
        if _has_shape(others[0], product.inputs[1].type.shape[1:]):
            bias, nodes, after = others, [product, after], only_users.get(after.outputs[0])
    then = None
    # With an attribute set, it would be gelu's estimate.
    if (
        isinstance(after, Apply)
        and after.op.name in ACTIVATIONS
        and not any(after.attributes.values())
    ):
        then, nodes = after.op.name, [*nodes, after]
    arrays = {"x": x, "weight": weight, **dict(zip(["bias"], bias, strict=False)), "mask": mask}
    attributes = {"biased": bool(bias), "linear": isinstance(product, Fused), "then": then}
    if before[1:]:
        attributes["transposed"] = True
    body, inputs = Graph(nodes=[*before, *nodes], results=nodes[-1].outputs), (*arrays.values(),)
    arguments = arrays | attributes
    return nodes[-1], Fused(inputs, body.results, product.line, MASKED_PRODUCT, arguments, body)
