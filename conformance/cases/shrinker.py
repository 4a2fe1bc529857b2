"""The shrinker, which makes a failing case small. Hypothesis could shrink only its recipe."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import numpy as np

from isolayer.conformance.cases.case import Case, shapes_of
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.spec.ir.entries import is_group
from isolayer.spec.ir.shapes import Arguments
from isolayer.spec.passes.requirements import broken_limit, misfit

_MOST_TRIES = 48  # each new shape may cost a compilation
_MOST_WORK = 40_000_000
_Candidates: TypeAlias = Iterator[tuple[object, Case]]  # each with a key, to try it only once


def shrink(
    traced: TracedSpec, case: Case, fails: Callable[[Case], bool], fixed: Collection[str]
) -> Case:
    """A simpler case that still `fails`. Names in `fixed` have a domain, so they do not change."""
    tries = work = 0
    for simpler in (_plainer, _smaller, _plainer, _rounder):
        refused: set[object] = set()
        has_shrunk = True
        while has_shrunk:
            has_shrunk = False
            for key, candidate in simpler(traced, case, fixed):
                if key in refused or not _meets_limits(traced, candidate):
                    continue
                if (tries := tries + 1) > _MOST_TRIES or work > _MOST_WORK:
                    return case
                work += traced.cost(candidate).work
                if has_shrunk := fails(candidate):
                    case = candidate
                    break
                refused.add(key)
    return case


def _meets_limits(traced: TracedSpec, case: Case) -> bool:
    shapes = shapes_of(case)
    is_misfit = misfit(traced.methods[case.method].parameters, shapes)
    return not (is_misfit or broken_limit(traced.graph(case), Arguments(shapes)))


def _plainer(traced: TracedSpec, case: Case, fixed: Collection[str]) -> _Candidates:
    if case.layout != "contiguous":
        yield "layout", dataclasses.replace(case, layout="contiguous")
    if case.loss_scale not in (0, 1):
        yield "scale", dataclasses.replace(case, loss_scale=1)
    if case.training:
        yield "mode", dataclasses.replace(case, training=False)
    for parameter in traced.methods[case.method].parameters:
        name, given = parameter.name, case.arguments[parameter.name]
        is_narrow = (
            isinstance(given, np.ndarray) and given.dtype.kind in "iu" and given.itemsize < 8
        )
        if is_narrow and parameter.pattern and not parameter.pattern.stored:
            yield (
                name,
                dataclasses.replace(case, arguments={**case.arguments, name: given.astype(int)}),
            )
        if parameter.is_flag and given:
            plainer = dataclasses.replace(case, arguments={**case.arguments, name: False})
            if traced.variant(plainer) in traced.methods[case.method].graphs:
                yield name, plainer
    free = [path for path in case.fields if path not in fixed]
    for dropped in (free, *([path] for path in free[:8])) if free else ():
        fields = {path: x for path, x in case.fields.items() if path not in dropped}
        yield tuple(dropped), dataclasses.replace(case, fields=fields)


def _smaller(traced: TracedSpec, case: Case, fixed: Collection[str]) -> _Candidates:
    def changed(arguments: dict[str, object]) -> Case:
        return dataclasses.replace(case, arguments={**case.arguments, **arguments})

    def cut(axes: dict[str, list[int]], part: int | slice) -> Case:
        arrays = {name: case.arguments[name] for name in axes}
        keys = {
            name: tuple(part if axis in axes[name] else slice(None) for axis in range(x.ndim))
            for name, x in arrays.items()
        }
        return changed({name: np.array(x[keys[name]]) for name, x in arrays.items()})

    for name, given in case.arguments.items():
        for size in (1, given // 2) if type(given) is int and name not in fixed else ():
            if 0 < size < given:
                yield (name, given, size), changed({name: size})
    for label, axes in traced.run_time_axes(case).items():
        (name, [axis, *_]), *_ = axes.items()
        size = case.arguments[name].shape[axis]
        half = (size + 1) // 2
        # A domain's function may tie a row together, as a simplex does.
        if label[0] in fixed or (axis and not axes.keys().isdisjoint(fixed)):
            continue
        if size == 1 and is_group(label[0]) and case.arguments[name].ndim > 2:
            yield (label, 1), cut(axes, 0)
        spans = [(0, 1), (0, half), (size - half, size), (0, size - 1), (1, size)]
        for start, stop in dict.fromkeys(spans) if size > 1 else ():
            yield (label, size, start, stop), cut(axes, slice(start, stop))


def _rounder(traced: TracedSpec, case: Case, fixed: Collection[str]) -> _Candidates:
    for group in ("arguments", "fields"):
        arrays = getattr(case, group)
        for name, x in arrays.items():
            if name in fixed or getattr(x, "dtype", None) != np.float32:
                continue
            for digits in (0, 1, 3):
                rounded = np.asarray(np.round(x, digits))
                if np.array_equal(rounded, x):
                    break
                changes: Any = {group: {**arrays, name: rounded}}
                yield (group, name, digits), dataclasses.replace(case, **changes)
