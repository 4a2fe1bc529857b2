"""`Cost`: a case's work, counted on the graph and never timed, so that a seed repeats a run."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from isolayer.conformance.cases.shapes import Shapes, entries
from isolayer.spec.ir.graph import Apply, AssociativeScan, Call, Graph, Loop, Node, Value, While
from isolayer.spec.ir.shapes import Arguments

# In units of work. One is what the reference spends on an entry of an array: about 0.2 µs.
_PRODUCTS_PER_UNIT, _EINSUM_SLOWNESS, _FACTORING_SLOWNESS = 100, 20, 10
_STEP, _COMPILATION, _COMPILED_OP = 1_000, 10_000_000, 100_000
_USUAL_TURNS = 32
BULKY = 1 << 20  # from this work on, a case gets fewer replays


class Cost(NamedTuple):
    entries: int = 0  # of the arrays that the reference holds, fields among them
    products: int = 0  # multiplications inside matrix products and convolutions
    ops: int = 0  # as written, with the step of a loop once
    repeats: int = 0  # the ops that loops run
    opaque: int = 0  # entries that go into primitives which may relate each to all others

    @property
    def work(self) -> int:
        """The work of running the reference once."""
        return self.entries + self.products // _PRODUCTS_PER_UNIT + _STEP * self.repeats

    @property
    def compilation(self) -> int:
        """The work of a backend for a new shape."""
        return _COMPILATION + _COMPILED_OP * self.ops


def cost_of(graph: Graph, shapes: Shapes) -> Cost:
    return _of_call(graph, tuple(shapes.items()))


@functools.lru_cache(64)
def _of_call(graph: Graph, items: tuple[tuple[str, object], ...]) -> Cost:
    return _total([Cost(entries(dict(items))), _of_graph(graph, Arguments(dict(items)), {})])


def _total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def _of_graph(graph: Graph, given: Arguments, calls: dict[object, Cost]) -> Cost:
    given = graph.with_inner_sizes(given)
    return _total(_of_node(node, given, calls) for node in graph.nodes)


def _of_node(node: Node, given: Arguments, calls: dict[object, Cost]) -> Cost:
    shapes: list[Any] = [
        given.shape(x.type.shape) if isinstance(x, Value) else () for x in node.inputs
    ]
    if isinstance(node, Call):
        passed = {
            name: shape if isinstance(x, Value) else given.size(x)
            for name, x, shape in zip(node.passed, node.inputs, shapes, strict=True)
        }
        if (key := (node.graph, *passed.values())) not in calls:
            calls[key] = _of_graph(node.graph, Arguments(passed), calls)
        return calls[key]
    inside = _total(_of_graph(body, given, calls) for body in node.bodies)
    results = sum(math.prod(given.shape(y.type.shape)) for y in node.outputs)
    if isinstance(node, Loop | AssociativeScan):
        # Each turn sends a whole gradient to every sequence, and to what the step reads.
        length = _turns(node, shapes, given)
        read = sum(map(math.prod, shapes[getattr(node, "carries", 0) :]))
        turn = inside._replace(entries=inside.entries + read, repeats=inside.repeats + inside.ops)
        return _total([Cost(results), Cost(*(length * n for n in turn))._replace(ops=inside.ops)])
    if node.bodies:
        return inside
    within = _within(node, shapes, results) if isinstance(node, Apply) else Cost()
    return _total([Cost(results, ops=1 if isinstance(node, Apply) else 0), within])


def _turns(
    node: Loop | AssociativeScan, shapes: Sequence[tuple[int, ...]], given: Arguments
) -> Any:
    if isinstance(node, While):  # only the values could tell
        bound = _USUAL_TURNS if node.max_steps is None else given.size(node.max_steps)
        return min(bound, _USUAL_TURNS)
    return shapes[node.carries][0] if isinstance(node, Loop) else 2  # times the whole sequences


def _within(node: Apply, shapes: Sequence[tuple[int, ...]], results: int) -> Cost:
    """What the size of an op's result does not show."""
    name, sizes = node.op.name, [*map(math.prod, shapes)]
    if node.op.is_users:
        return Cost(opaque=0 if node.op.elementwise else sum(sizes))
    if node.op.mixed_axes and name != "fourier":  # a factorisation
        return Cost(products=_FACTORING_SLOWNESS * sum(sizes) * min(shapes[0][-2:]))
    if name in ("conv", "conv_transpose"):
        return Cost(products=results * sizes[1] // shapes[1][-1])
    if name in ("max_pool", "avg_pool"):
        return Cost(results * math.prod(node.attributes["window"]) // 4)
    if name == "matmul":
        left, right = shapes
        # A matrix that is broadcast gets a gradient for each entry of the other's batch.
        shared = math.prod(right[:-2]) * math.prod(left[-2:]) if len(right) > len(left) else 0
        return Cost(shared, results * left[-1])
    return _of_einsum(node.attributes["equation"], shapes) if name == "einsum" else Cost()


def _of_einsum(equation: str, shapes: Sequence[tuple[int, ...]]) -> Cost:
    letters: dict[str, int] = {}
    batch, named = 1, 0
    for term, shape in zip(equation.partition("->")[0].split(","), shapes, strict=True):
        front, _, back = term.partition("...")
        end = len(shape) - len(back)
        own = dict(zip(front + back, shape[: len(front)] + shape[end:], strict=True))
        letters |= own
        batch, named = (
            max(batch, math.prod(shape[len(front) : end])),
            named + math.prod(own.values()),
        )
    return Cost(batch * named, _EINSUM_SLOWNESS * batch * math.prod(letters.values()))
