"""Traces a method again, to find Python in it that no graph can stand for."""

import dataclasses
import inspect
import pickle
import random
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from isolayer.spec.errors import Line, SpecError, warn_at
from isolayer.spec.ir.context import entered
from isolayer.spec.ir.graph import Apply, Call, Constant, Graph, Node, Value
from isolayer.spec.ir.shapes import demand, rank
from isolayer.spec.ir.sizes import Axes, Size
from isolayer.spec.layer import Layer
from isolayer.spec.tracing.recorder import Recorder

NOT_REPEATABLE = (
    "it gives other numbers each time it runs, but a model would keep those of one run for ever. "
    "Draw with ops.random, or keep the values in a buffer with an initialiser."
)
_DRAWS = (
    "Python's or NumPy's global generator was drawn from while it was traced, and a model keeps "
    "the outcome of one trace for ever. Draw with ops.random."
)
_COUNTS_AXES = (
    "{} counts or picks the axes of `...`, which works only where that is one axis. Unpack a shape "
    "only to build another or for math.prod. Use x.ndim and x.shape[i], or name the axes."
)


def verified(record: Callable[..., Recorder], subject: str, function: Callable[..., Any]) -> Graph:
    """`record` traces the function once more, with padding around the `...` that it is given."""
    before, first = _global_generators(), record()
    expected, after = fingerprint(first.graph), _global_generators()
    if after != before or any(map(_holds_a_number, first.graph.all_nodes())):
        if fingerprint(record().graph) != expected:
            raise SpecError(NOT_REPEATABLE)
        if _global_generators() != after:  # a draw may well steer a branch the same way twice
            code = inspect.unwrap(function).__code__
            warn_at(Line(code.co_filename, code.co_firstlineno), subject, _DRAWS)
    for axes, line in first.unpacked_at.items():
        try:
            counts_axes = fingerprint(record(axes).graph) != expected
        except Exception:
            counts_axes = True
        if counts_axes:  # the graph then holds for just the one entry that the trace saw
            with entered(first):
                demand(rank((axes,)) == 1, _COUNTS_AXES.format(line))
    return first.graph


def _holds_a_number(node: Node) -> bool:
    has_attributes = isinstance(node, Apply) and bool(node.attributes)
    has_number = any(not isinstance(x, Value) for x in node.inputs)
    has_number |= isinstance(node, Call) and bool(node.plain)
    return isinstance(node, Constant) or has_attributes or has_number


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def fingerprint(graph: Graph) -> list[Any]:
    numbers: dict[Value, int] = {}

    def described(part: Any) -> Any:
        if isinstance(part, Value):
            return numbers.setdefault(part, len(numbers))
        if isinstance(part, tuple | list):
            return [*map(described, part)]
        if isinstance(part, Mapping):
            return described([*part.items()])
        if isinstance(part, np.ndarray):
            return part.shape, part.tobytes()
        if isinstance(part, Number | str | Size | Axes | slice):
            return repr(part)
        # A function that the method defines is a new object in each trace, but keeps its name.
        return id(part) if isinstance(part, Layer) else getattr(part, "name", None)

    def parts(node: Node) -> list[Any]:
        own = [getattr(node, each.name) for each in dataclasses.fields(node)]
        bodies = [(body.inputs, body.results) for body in node.bodies]
        return [type(node).__name__, own, bodies, [repr(value.type) for value in node.outputs]]

    limits = [repr(requirement.condition) for requirement in graph.requirements]
    return described(
        [graph.inputs, [*map(parts, graph.all_nodes())], graph.results, limits, repr(graph.nest)]
    )
