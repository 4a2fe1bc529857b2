"""Which values may share memory with others, in a framework whose ops can give views."""

from collections.abc import Set

from isolayer.spec.ir.graph import (
    Apply,
    Call,
    ControlFlow,
    CustomGradient,
    Fused,
    Graph,
    Loop,
    Node,
    Value,
)
from isolayer.spec.passes.in_place import Updated


def aliases_in(node: Node, sources: Set[Value], view_ops: Set[str]) -> set[Value]:
    """The outputs of a node that may share the memory of one of the sources."""
    given = [isinstance(x, Value) and x in sources for x in node.inputs]
    if not view_ops or not any(given):
        return set()
    if isinstance(node, Apply):
        is_view = node.op.name in view_ops or node.op.is_users
        return set(node.outputs) if is_view else set()
    if isinstance(node, Updated):
        return set(node.outputs) if node.is_done and given[0] else set()
    if isinstance(node, Fused):
        if node.op.name in view_ops:  # as it is spelt, whatever its body does
            return set(node.outputs)
        return set(node.outputs) & _followed(node.body, sources, view_ops)
    if isinstance(node, Call):
        pairs = zip(node.passed, given, strict=True)
        passed = {node.graph.inputs[name] for name, is_source in pairs if is_source}
        found = _followed(node.graph, passed, view_ops)
        results = zip(node.outputs, node.graph.results, strict=True)
        return {output for output, result in results if result in found}
    if isinstance(node, Loop):
        # With no turns the last carries are the first, and a step may hand on what it reads.
        from_outside = _followed(node.step, sources, view_ops) & {
            *node.step.results[: node.carries]
        }
        is_shared = from_outside or any(given[: node.carries])
        return set(node.outputs[: node.carries]) if is_shared else set()
    return set(node.outputs) if isinstance(node, ControlFlow | CustomGradient) else set()


def _followed(graph: Graph, sources: Set[Value], view_ops: Set[str]) -> set[Value]:
    found = set(sources)
    for node in graph.nodes:
        found |= aliases_in(node, found, view_ops)
    return found
