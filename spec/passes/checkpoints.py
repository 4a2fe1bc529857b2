"""Gathers the nodes between the two boundaries of each checkpoint into one node.

A checkpoint changes no value. So a graph only marks where it starts and ends, every other pass
works across it, and the printer asks for this one last.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from isolayer.spec.ir.graph import Boundary, Graph, Node, Value


@dataclass(eq=False)
class Recomputed(Node):
    """Its inputs are what its body uses from outside, and its outputs the body's results."""

    body: Graph

    @property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.body.nodes)

    @property
    def may_have_effect(self) -> bool:
        return any(node.may_have_effect for node in self.body.nodes)


def with_checkpoints(
    nodes: Sequence[Node], results: Iterable[Value], is_free: Callable[[Node], bool]
) -> list[Node]:
    """A node that `is_free` computes nothing, as the read of a weight does, and moves out."""
    starts = (at for at, node in enumerate(nodes) if isinstance(node, Boundary))
    gathered, done = list[Node](), 0
    for start in starts:
        if start < done:
            continue
        end = _end_of(nodes, start)
        inside, needed = nodes[start + 1 : end], {*results, *_used_by(nodes[end:])}
        gathered += [*nodes[done:start], *filter(is_free, inside)]
        inside = with_checkpoints([node for node in inside if not is_free(node)], needed, is_free)
        outputs = tuple(y for node in inside for y in node.outputs if y in needed)
        body = Graph(nodes=inside, results=outputs, returns_tuple=len(outputs) > 1)
        node = Recomputed(tuple(body.outer_values()), outputs, nodes[start].line, body)
        gathered += [node] if outputs else inside
        done = end + 1
    return [*gathered, *nodes[done:]]


def _end_of(nodes: Sequence[Node], start: int) -> int:
    depth = 0
    for at in range(start, len(nodes)):
        if isinstance(node := nodes[at], Boundary):
            depth += 1 if node.opens else -1
            if not depth:
                break
    return at


def _used_by(nodes: Iterable[Node]) -> set[Value]:
    return {x for node in nodes for x in node.inputs if isinstance(x, Value)}
