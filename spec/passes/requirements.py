"""Finds out whether given shapes break a limit of a graph, or of any graph that it calls."""

import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.context import entered
from isolayer.spec.ir.entries import mismatch
from isolayer.spec.ir.graph import Call, Graph, Value
from isolayer.spec.ir.patterns import could_fit
from isolayer.spec.ir.shapes import Arguments
from isolayer.spec.ir.sizes import RELATIONS


def broken_limit(graph: Graph, given: Arguments, seen: set[Any] | None = None) -> str | None:
    """The first limit that is certainly broken. With real shapes, every answer is certain."""
    seen = set() if seen is None else seen
    for condition, message in graph.requirements:
        with if_decidable():
            left, right = given.size(condition.left), given.size(condition.right)
            if RELATIONS[condition.relation](left, right) is False:
                return f"{message} (Here {left} {condition.relation} {right} is false.)"
    calls = (node for node in graph.all_nodes() if isinstance(node, Call))
    inner = functools.cache(lambda: graph.with_inner_sizes(given))
    for call in {_kind_of(call): call for call in calls}.values():
        with if_decidable():
            if problem := _broken_by_call(call, inner(), seen):
                return problem
    return None


def _kind_of(call: Call) -> Hashable:
    """Twins in a row are called on the very same types."""
    return call.graph, *(id(x.type if isinstance(x, Value) else x) for x in call.inputs)


def _broken_by_call(call: Call, given: Arguments, seen: set[Any]) -> str | None:
    passed: dict[str, Any] = {
        name: given.shape(x.type.shape) if isinstance(x, Value) else given.size(x)
        for name, x in zip(call.passed, call.inputs, strict=True)
    }
    if (key := (call.graph, repr(passed))) in seen:  # shared layers would multiply the work
        return None
    seen.add(key)
    names: dict[str, Any] = {}
    for parameter in call.method.parameters:
        name, pattern = parameter.name, parameter.pattern
        if pattern and name in passed and not could_fit(passed[name], pattern.entries, names):
            return mismatch(name, passed[name], pattern.entries, {})
    return broken_limit(call.graph, Arguments(passed), seen)


@contextmanager
def if_decidable() -> Iterator[None]:
    """Skips a question about an axis inside a `...`: with no run, asking for one raises."""
    try:
        with entered(None):
            yield
    except SpecError:
        pass
