"""Finds the trainables that no output depends on differentiably, and where each path is cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from isolayer.spec.errors import Line, located
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import (
    AfterTopK,
    Apply,
    AssociativeScan,
    Call,
    Cond,
    CustomGradient,
    Fused,
    Graph,
    Load,
    Loop,
    Node,
    Program,
    Store,
    Value,
    While,
)
from isolayer.spec.layer import Layer
from isolayer.spec.ops.elementwise.logic import STOP_GRADIENT
from isolayer.spec.ops.record import ASTYPE
from isolayer.spec.structure import first_paths, label, path_to, structure_of

_OUTPUT = object()
_MOST_NAMED = 6


class Cut(NamedTuple):
    cause: str
    line: Line | None = None


_UNUSED = Cut("it is never read, or nothing uses what is computed from it")


class _Edge(NamedTuple):
    """Its ends are fields' paths, `_OUTPUT`, or values with the calls that lead to them."""

    source: Hashable
    target: Hashable
    cut: Cut | None = None


def lost_gradients(program: Program) -> dict[str, Cut]:
    """By path, apart from those that are meant to get no gradient."""
    paths = expecting_gradients(program)
    methods = [m for name, m in program.methods[program.root].items() if not name.startswith("_")]
    edges: list[_Edge] = []
    for graph in dict.fromkeys(graph for method in methods for graph in method.graphs.values()):
        if not paths:
            break
        own = [*_edges(program, graph, ()), *(_Edge(((), y), _OUTPUT) for y in graph.results)]
        trained = _reach([_OUTPUT], ((e.target, e.source) for e in own if not e.cut))
        paths = [path for path in paths if path not in trained]
        edges += reversed(own)
    useful = _reach([_OUTPUT], ((e.target, e.source) for e in edges)) if paths else set()
    whole = _neighbors((e.source, e.target) for e in edges if not e.cut) if paths else {}
    # A cut on the way to an output is likelier to be the mistake than an assignment beside it,
    # and a late one than an early one, which may be a comparison that the gradient passes by.
    cuts = sorted((e for e in edges if e.cut), key=lambda e: e.target not in useful)
    found = {}
    for path in paths:
        reached = _spread([path], whole)
        found[path] = next((e.cut for e in cuts if e.cut and e.source in reached), _UNUSED)
    return found


def expecting_gradients(program: Program) -> list[str]:
    """The trainables that no layer lists in `without_gradient`."""
    excused = set()
    for structure in map(structure_of, program.paths):
        for name in structure.without_gradient:
            excused.add(structure.arrays.get(name))
            held = (
                c for path, c in structure.children.items() if f"{path}.".startswith(f"{name}.")
            )
            for layer in (layer for child in held for layer in first_paths(child)):
                excused.update(structure_of(layer).arrays.values())
    return [
        path_to(layer, path, name)
        for layer, path in program.paths.items()
        for name, field in structure_of(layer).arrays.items()
        if field.role == "trainable" and field not in excused
    ]


def advice(cut: Cut) -> str:
    return (
        f"{cut.cause}. Keep a differentiable path to an output, tag it buffer, or say that this is "
        'meant with `without_gradient = ("name",)` in the class of the field or of its parent'
    )


def warnings_of(program: Program) -> list[str]:
    """One for each place where gradients are lost."""
    groups: dict[Cut, list[str]] = defaultdict(list)
    for path, cut in lost_gradients(program).items():
        groups[cut].append(path)
    messages = []
    for cut, paths in groups.items():
        named = ", ".join(map(repr, paths[:_MOST_NAMED]))
        if len(paths) > _MOST_NAMED:
            named += f", {len(paths) - _MOST_NAMED} more"
        noun = "trainables" if len(paths) > 1 else "trainable"
        problem = f"no gradient can reach the {noun} {named}"
        subject = label(program.root, "")
        messages.append(str(located(subject, f"{problem}: {advice(cut)}.", ("at", cut.line))))
    return messages


def _neighbors(pairs: Iterable[tuple[Hashable, Hashable]]) -> dict[Hashable, list[Hashable]]:
    found = defaultdict(list)
    for start, end in pairs:
        found[start].append(end)
    return found


def _spread(starts: list[Hashable], neighbors: dict[Hashable, list[Hashable]]) -> set[Hashable]:
    reached, pending = set(starts), list(starts)
    while pending:
        new = set(neighbors.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached


def _reach(starts: list[Hashable], pairs: Iterable[tuple[Hashable, Hashable]]) -> set[Hashable]:
    return _spread(starts, _neighbors(pairs))


def _edges(
    program: Program, graph: Graph, calls: tuple[Node, ...], moved: tuple[str, str] = ("", "")
) -> Iterator[_Edge]:
    """Each call is followed by itself: a shared layer may pass gradients on in only one.

    `moved` has the path of the layer that the graph was traced on, and that of its twin.
    """

    def place_of(layer: Layer) -> str:
        return moved[1] + program.paths[layer].removeprefix(moved[0])

    def path_of(node: Load | Store) -> str:
        return path_to(node.layer, place_of(node.layer), node.field)

    def links(sources: Iterable[Any], targets: Iterable[Value], *ends: Any) -> Iterator[_Edge]:
        start, end = ends or (calls, calls)
        pairs = zip(sources, targets, strict=False)
        return (_Edge((start, x), (end, y)) for x, y in pairs if isinstance(x, Value))

    for node in graph.nodes:
        if isinstance(node, Load):
            yield _Edge(path_of(node), (calls, node.outputs[0]))
        elif isinstance(node, Store):
            cut = Cut(f"its path is cut by the `assign` to {node.field!r}", node.line)
            yield _Edge((calls, node.inputs[0]), path_of(node), cut)
        elif isinstance(node, Apply | CustomGradient):
            for at, x in enumerate(node.inputs):
                if isinstance(x, Value):
                    yield _Edge((calls, x), (calls, node.outputs[0]), _cut(node, at))
        elif isinstance(node, Fused | AfterTopK):
            yield from _edges(program, node.bodies[0], calls, moved)
        elif isinstance(node, Cond):
            for branch in node.bodies:
                yield from links(branch.results, node.outputs)
                yield from _edges(program, branch, calls, moved)
            yield from (_Edge((calls, node.inputs[0]), (calls, y)) for y in node.outputs)
        elif isinstance(node, AssociativeScan):
            sequences, combine = node.inputs[: len(node.outputs)], node.combine
            for sources in sequences, combine.results:
                yield from links(sources * 2, combine.inputs.values())
                yield from links(sources, node.outputs)
            yield from _edges(program, combine, calls, moved)
        elif isinstance(node, Loop):
            step, inputs = node.step, list(node.step.inputs.values())
            if isinstance(node, While):
                yield from _edges(program, node.condition, calls, moved)
                yield from links(node.condition.results * node.carries, node.outputs)
                yield from links(node.inputs, node.outputs)  # if it never turns
            yield from links(node.inputs, inputs)
            yield from links(step.results[: node.carries], inputs)
            yield from links(step.results, node.outputs)
            yield from _edges(program, step, calls, moved)
        elif isinstance(node, Call):
            inner, callee = (*calls, node), node.graph
            yield from links(node.inputs, map(callee.inputs.get, node.passed), calls, inner)  # type: ignore[arg-type]
            traced_on = program.paths[node.method.layer or node.layer]
            yield from _edges(program, callee, inner, (traced_on, place_of(node.layer)))
            yield from links(callee.results, node.outputs, inner, calls)


def _cut(node: Apply | CustomGradient, at: int) -> Cut | None:
    """What keeps a gradient from this operand, if anything does."""
    if isinstance(node, CustomGradient):
        given = node.backward.results[at : at + 1]
        is_constant = any(not n.inputs for n in node.backward.nodes if n.outputs == given)
        cause = f"the custom gradient of {node.name}" if is_constant or not given else None
    elif not dtypes.is_float(dtype := node.outputs[0].type.dtype):
        is_comparison = dtype == dtypes.BOOL and len(node.inputs) == 2
        cause = f"ops.{node.op.name}, which gives {dtype}s"
        cause = f"a comparison (ops.{node.op.name})" if is_comparison else cause
        cause = f"a cast to {dtype}" if node.op is ASTYPE else cause
    elif node.op.is_flat(**node.attributes):
        cause = f"ops.{node.op.name}, whose gradient is 0"
    elif node.op is STOP_GRADIENT:
        cause = "ops.stop_gradient"
    else:
        cause = None if node.op.pullbacks[at] else f"ops.{node.op.name}, which has no gradient"
    return Cut(f"its path is cut by {cause}", node.line) if cause else None
