"""Shapes that a method accepts, with every run-time size as large as in real use."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from isolayer.conformance.cases.costs import cost_of
from isolayer.conformance.cases.shapes import (
    Label,
    Shapes,
    admissible_shapes,
    limit_numbers,
    run_time_axes,
    with_entries,
)
from isolayer.spec import SpecError
from isolayer.spec.ir.entries import is_group
from isolayer.spec.ir.graph import TracedMethod, Variant
from isolayer.spec.ir.shapes import Arguments
from isolayer.spec.passes.requirements import broken_limit

Given: TypeAlias = Mapping[str, tuple[int, ...]]  # by name: one size, or the axes of `...`
_Sizes: TypeAlias = dict[Label, int]
_POWERS = [1 << n for n in range(1, 13)]
_LONGEST_SIDE = 512
_WORK = 1 << 24  # of one call, which then takes some tens of milliseconds on a CPU


def realistic_shapes(method: TracedMethod, absent: frozenset[str], given: Given) -> Shapes:
    """The sizes that are not given start small, and double in turn while a call stays quick."""
    defaults = {p.name: (p.default,) for p in method.parameters if type(p.default) is int}
    return _Search(method, absent, {**defaults, **given}).shapes()


class _Search:
    def __init__(self, method: TracedMethod, absent: frozenset[str], given: Given) -> None:
        self._method, self._absent, self._given = method, absent, given
        self._graphs = [graph for each, graph in method.graphs.items() if each.absent == absent]
        passed = [p for p in method.parameters if p.name not in absent and not p.is_flag]
        entries = (x for p in passed for x in (p.pattern.entries if p.pattern else [p.name]))
        self._names = [x for x in entries if isinstance(x, str)]

    def shapes(self) -> Shapes:
        sizes = self._start()
        free = [label for label in sizes if self._axes_given(label[0]) is None]
        tries = *_POWERS, *limit_numbers(self._graphs[0])
        for label in free:
            sizes = next(filter(None, (self._with(sizes, label, n, free) for n in tries)), sizes)
        most = _WORK + 2 * self._work(sizes)  # the weights alone may be more than `_WORK`
        for _ in _POWERS:
            for label, size in [(label, 2 * sizes[label]) for label in reversed(free)]:
                doubled = self._with(sizes, label, size, free)
                if doubled and size <= _POWERS[-1] and self._work(doubled) <= most:
                    sizes = doubled
        return self._as_shapes(sizes)

    def _start(self) -> _Sizes:
        """Any sizes that meet the limits, with the given ones among them."""
        first_problem = None
        for sizes in map(self._with_given, self._guesses()):
            if not (problem := self._problem(sizes)):
                return sizes
            first_problem = first_problem or problem
        raise SpecError(first_problem)

    def _guesses(self) -> Iterator[_Sizes]:
        exact = {name: axes * 2 for name, axes in self._given.items() if not is_group(name)}
        for domains in ({}, exact):  # a limit may tie a free size to a given one
            drawn = admissible_shapes(self._method, Variant(False, self._absent), 0, domains)
            yield from sorted(map(self._sizes_of, with_entries(drawn)), key=self._oddness)
        # A flattened image fixes only the product of its sides.
        sides = [*range(2, _LONGEST_SIDE + 1), *(n for axes in self._given.values() for n in axes)]
        yield from ({(name, 0): n for name in self._names} for n in sides)

    def _oddness(self, sizes: _Sizes) -> tuple[bool, bool, int]:
        """The usual input has a batch and another axis, and no more than it needs."""
        ranks = [len(x) for x in self._as_shapes(sizes).values() if isinstance(x, tuple)]
        return not any(is_group(name) for name, _ in sizes), max(ranks, default=0) < 2, len(sizes)

    def _sizes_of(self, shapes: Shapes) -> _Sizes:
        axes = run_time_axes(self._method, shapes).items()
        sizes = {label: shapes[x][at[0]] for label, places in axes for x, at in places.items()}
        return sizes | {(name, 0): n for name, n in shapes.items() if isinstance(n, int)}

    def _axes_given(self, name: str) -> tuple[int, ...] | None:
        return self._given.get("..." if is_group(name) else name)

    def _with_given(self, sizes: _Sizes) -> _Sizes:
        given = {name: self._axes_given(name) for name in self._names}
        own = {(name, at): n for name, axes in given.items() for at, n in enumerate(axes or ())}
        return {label: n for label, n in sizes.items() if given[label[0]] is None} | own

    def _with(self, sizes: _Sizes, label: Label, size: int, free: Sequence[Label]) -> _Sizes | None:
        """With one size changed, or else with all that equal it, if that meets the limits."""
        for group in ([label], [other for other in free if sizes[other] == sizes[label]]):
            if not self._problem(changed := sizes | dict.fromkeys(group, size)):
                return changed
        return None

    def _problem(self, sizes: _Sizes) -> str | None:
        arguments = Arguments(self._as_shapes(sizes))
        return next(filter(None, (broken_limit(graph, arguments) for graph in self._graphs)), None)

    def _work(self, sizes: _Sizes) -> int:
        return cost_of(self._graphs[0], self._as_shapes(sizes)).work

    def _as_shapes(self, sizes: _Sizes) -> Shapes:
        def axes(entry: int | str) -> tuple[int, ...]:
            own = tuple(n for (name, _), n in sizes.items() if name == entry)
            return (entry,) if isinstance(entry, int) else own

        return {
            p.name: None
            if p.name in self._absent
            else (sum(map(axes, p.pattern.entries), ()) if p.pattern else sizes[p.name, 0])
            for p in self._method.parameters
            if not p.is_flag
        }
