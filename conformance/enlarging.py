"""Finds shapes that a method accepts, with one run-time size as large as in real use."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from isolayer.conformance.costs import Cost, cost_of
from isolayer.conformance.shapes import Label, Shapes, limit_numbers, run_time_axes
from isolayer.spec.graph import Graph, TracedMethod
from isolayer.spec.limits import broken_limit
from isolayer.spec.patterns import is_group
from isolayer.spec.shapes import Arguments

# Primes, so that no block divides them. Libraries change their algorithms at 1,024 and 32,768.
_BATCHES, _SIZES = (40_009, 4_099, 1_031, 257), (1_031, 257)
_ORDINARY = 33  # which the usual cases reach
_CHEAP = 1 << 22  # work, up to which the other sizes are 2 and not 1


class Enlargement(NamedTuple):
    name: str  # of the size
    size: int
    shapes: Shapes | None  # None if no size above the ordinary ones is affordable
    is_cut: bool  # the method takes a larger one, which costs too much


def enlargements(
    method: TracedMethod,
    graph: Graph,
    usual: Sequence[Shapes],
    domains: Mapping[str, Any],
    is_affordable: Callable[[Cost], bool],
) -> Iterator[Enlargement]:
    """One for each size that is free to grow. The batch is the first, or the one of that name."""
    by_ranks = {tuple(len(x) for x in s.values() if isinstance(x, tuple)): s for s in usual[::-1]}
    bases = [_Base(method, graph, shapes, domains) for shapes in by_ranks.values()]
    limits = {n for number in limit_numbers(graph) for n in (number - 1, number)}
    for label in dict.fromkeys(label for base in bases[::-1] for label in base.sizes):
        own = [base for base in bases if label in base.sizes]
        wanted = _BATCHES if label in (next(iter(own[0].sizes)), ("batch", 0)) else _SIZES
        ends = (*limits, domains.get(_name(label), (0, 0))[1])
        lower = {int(n) for n in ends if _ORDINARY < n < wanted[0]}
        name = f"axis {label[1]} of ..." if is_group(label[0]) else label[0]
        found = Enlargement(name, _ORDINARY, None, False)
        for size in sorted({*wanted, *lower}, reverse=True):
            choices = [(cost_of(graph, s), s, n) for b in own for s, n in b.grown(label, size)]
            if affordable := [choice for choice in choices if is_affordable(choice[0])]:
                _, shapes, size = min(affordable, key=lambda choice: choice[0].work)
                found = found._replace(size=size, shapes=shapes)
                break
            found = found._replace(is_cut=found.is_cut or bool(choices))
        if found.shapes or found.is_cut:
            yield found


def _name(label: Label) -> str:
    return "..." if is_group(label[0]) else label[0]


class _Base:
    """Shapes that meet every limit, seen as their run-time sizes."""

    def __init__(
        self, method: TracedMethod, graph: Graph, shapes: Shapes, domains: Mapping[str, Any]
    ) -> None:
        self._graph, self._shapes, self._domains = graph, shapes, domains
        self._axes = run_time_axes(method, shapes)
        self.sizes = {
            label: shapes[name][axes[0]]
            for label, places in self._axes.items()
            for name, axes in places.items()
        } | {(name, 0): size for name, size in shapes.items() if isinstance(size, int)}

    def grown(self, label: Label, wanted: int) -> Iterator[tuple[Shapes, int]]:
        """At most one choice, with a size from `wanted` up and the others as small as they go."""
        old = self.sizes[label]
        # A limit may ask for a multiple, or tie two sizes together.
        sizes = dict.fromkeys(step * math.ceil(wanted / step) for step in (1, old, 32))
        groups = [label], [other for other, size in self.sizes.items() if size == old]
        for size, group in ((size, group) for size in sizes for group in groups):
            if self._is_valid(found := self.sizes | dict.fromkeys(group, size)):
                found = self._reduced(found, group, 2)
                if cost_of(self._graph, self._as_shapes(found)).work > _CHEAP:
                    found = self._reduced(found, group, 1)
                yield self._as_shapes(found), size
                return

    def _reduced(self, sizes: dict[Label, int], kept: list[Label], least: int) -> dict[Label, int]:
        for label in sizes:
            if label not in kept and self._is_valid(smaller := sizes | {label: least}):
                sizes = smaller
        return sizes

    def _is_valid(self, sizes: Mapping[Label, int]) -> bool:
        for label, size in sizes.items():
            low, high = self._domains.get(_name(label), (0, math.inf))
            if not low <= size <= high:
                return False
        return not broken_limit(self._graph, Arguments(self._as_shapes(sizes)))

    def _as_shapes(self, sizes: Mapping[Label, int]) -> Shapes:
        shapes = {k: sizes[k, 0] if isinstance(x, int) else x for k, x in self._shapes.items()}
        for label, places in self._axes.items():
            for name, axes in places.items():
                shapes[name] = tuple(
                    sizes[label] if axis in axes else n for axis, n in enumerate(shapes[name])
                )
        return shapes
