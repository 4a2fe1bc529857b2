"""Shapes that a method accepts, with one run-time size as large as in real use."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from isolayer.conformance.cases.costs import Cost, cost_of
from isolayer.conformance.cases.shapes import Label, Shapes, limit_numbers, run_time_axes
from isolayer.spec.ir.entries import is_group
from isolayer.spec.ir.graph import Graph, TracedMethod
from isolayer.spec.ir.shapes import Arguments
from isolayer.spec.passes.requirements import broken_limit

# Primes, so that no block divides them. Libraries change their algorithms at 1,024 and 32,768.
_BATCHES, _SIZES = (40_009, 4_099, 1_031, 257), (1_031, 257)
_ORDINARY = 33  # which the usual cases reach
_CHEAP = 1 << 22  # work, up to which a long sequence comes in a batch of 2


class Enlargement(NamedTuple):
    name: str  # of the size
    size: int
    shapes: Shapes | None  # None if no size above the ordinary ones is affordable
    is_cut: bool  # the method takes a larger one, which costs too much


class _Choice(NamedTuple):
    shapes: Shapes
    size: int
    cost: Cost
    is_thin: bool  # the other sizes are 1, which hides some faults


def enlargements(
    method: TracedMethod,
    graph: Graph,
    usual: Sequence[Shapes],
    domains: Mapping[str, Any],
    is_affordable: Callable[[Cost], bool],
) -> Iterator[Enlargement]:
    """One for each size that is free to grow. The batch is the first, or the one of that name."""
    by_ranks = {tuple(len(x) for x in s.values() if isinstance(x, tuple)): s for s in usual[::-1]}
    bases = [_RunTimeSizes(method, graph, shapes, domains) for shapes in by_ranks.values()]
    labels = list(
        dict.fromkeys(x for b in sorted(bases, key=lambda b: -len(b.sizes)) for x in b.sizes)
    )
    limits = {n for number in limit_numbers(graph) for n in (number - 1, number)}
    for label in labels:
        own = [base for base in bases if label in base.sizes]
        if label[1] > 1 and len(own) < len(bases):  # only one more axis, which it does not need
            continue
        wanted = _BATCHES if label in (labels[0], ("batch", 0)) else _SIZES
        ends = (*limits, domains.get(_name(label), (0, 0))[1])
        name = f"axis {label[1]} of `...`" if is_group(label[0]) else label[0]
        found = Enlargement(name, 0, None, False)
        for size in sorted({*wanted, *(int(n) for n in ends if _ORDINARY < n < wanted[0])})[::-1]:
            if size not in wanted and found.is_cut:  # no limit is in the way
                continue
            choices = [choice for base in own for choice in base.grown(label, size)]
            if affordable := [choice for choice in choices if is_affordable(choice.cost)]:
                best = min(affordable, key=lambda choice: (choice.is_thin, choice.cost.work))
                found = found._replace(size=best.size, shapes=best.shapes)
                break
            found = found._replace(is_cut=found.is_cut or bool(choices))
        if found.shapes or found.is_cut:
            yield found


def _name(label: Label) -> str:
    return "..." if is_group(label[0]) else label[0]


class _RunTimeSizes:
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

    def grown(self, label: Label, wanted: int) -> Iterator[_Choice]:
        """With a size from `wanted` up, and the others as small as they go."""
        old = self.sizes[label]
        # A limit may ask for a multiple, or tie two sizes together.
        sizes = dict.fromkeys(step * math.ceil(wanted / step) for step in (1, old, 32))
        groups = [label], [other for other, size in self.sizes.items() if size == old]
        for size, group in itertools.product(sizes, groups):
            if not self._is_valid(found := self.sizes | dict.fromkeys(group, size)):
                continue
            others = [other for other in self.sizes if other not in group]
            found = self._reduced(found, others, 2)
            if cost_of(self._graph, self._as_shapes(found)).work > _CHEAP:
                found = self._reduced(found, [x for x in list(self.sizes)[:1] if x in others], 1)
            for is_thin, each in ((False, found), (True, self._reduced(found, others, 1))):
                shapes = self._as_shapes(each)
                yield _Choice(shapes, size, cost_of(self._graph, shapes), is_thin)
            return

    def _reduced(self, sizes: dict[Label, int], labels: list[Label], size: int) -> dict[Label, int]:
        for label in labels:
            sizes = smaller if self._is_valid(smaller := sizes | {label: size}) else sizes
        return sizes

    def _is_valid(self, sizes: Mapping[Label, int]) -> bool:
        for label, size in sizes.items():
            low, high = self._domains.get(_name(label), (0, math.inf))
            if not low <= size <= high:
                return False
        return not broken_limit(self._graph, Arguments(self._as_shapes(sizes)))

    def _as_shapes(self, sizes: Mapping[Label, int]) -> Shapes:
        shapes: Shapes = {
            k: sizes[k, 0] if isinstance(x, int) else x for k, x in self._shapes.items()
        }
        for label, places in self._axes.items():
            for name, axes in places.items():
                shapes[name] = tuple(
                    sizes[label] if axis in axes else n for axis, n in enumerate(shapes[name])
                )
        return shapes
