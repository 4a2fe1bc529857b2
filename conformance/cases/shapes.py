"""Concrete shapes and sizes that meet a method's limits."""

import math
import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from isolayer.spec.ir.entries import is_group
from isolayer.spec.ir.graph import Call, Graph, TracedMethod, Variant
from isolayer.spec.ir.patterns import Pattern
from isolayer.spec.ir.shapes import Arguments
from isolayer.spec.ir.signatures import in_checking_order
from isolayer.spec.ir.sizes import terms_of
from isolayer.spec.passes.requirements import broken_limit

Shapes = dict[str, Any]  # by argument: a shape, an int for a size, or None. Flags have no entry.
Label = tuple[str, int]  # of a run-time size: its name, and its place if that is `...`


class _Preference(NamedTuple):
    batch: int | None  # the first run-time size
    group_rank: int  # the number of axes in `...`


# Each distinct shape costs a compilation on JAX, so there are only a few. A batch of 33 or 129 is
# one more than a kernel's block of rows. Each pair is a `_Preference`.
_USUAL = ((3, 2), (4, 1), (0, 1), (1, 1), (33, 1), (None, 0))
_DEEP = ((129, 1), (2, 3), (None, 2))
_ATTEMPTS = 600
_SIZES = (1, 2, 3, 4, 5, 7, 12, 17)
_MOST_ENTRIES = 1 << 20


def admissible_shapes(
    method: TracedMethod,
    variant: Variant,
    seed: int,
    domains: Mapping[str, Any] | None = None,
    deep: bool = False,
) -> list[Shapes]:
    """Different choices that meet every limit, and each size's domain. Ordinary ones come first."""
    graph, draw, domains = method.graphs[variant], random.Random(seed), domains or {}
    # A limit such as k <= n tells which sizes are worth a try.
    hinted = sorted({size for n in limit_numbers(graph) for size in (n, n + 1, 2 * n + 1)})
    found: list[Shapes] = []
    for batch, group_rank in _USUAL + _DEEP if deep else _USUAL:
        preference, refused = _Preference(batch, group_rank), []
        for attempt in range(_ATTEMPTS):
            sizes = _SIZES if attempt < _ATTEMPTS // 10 else (*_SIZES, *hinted, *hinted)
            if attempt >= _ATTEMPTS // 5:
                preference = _Preference(None, draw.choice((0, 1, 2, 3)))
            shapes = _draw(method, variant, draw, sizes, preference, domains, len(found))
            if shapes in found or shapes in refused or entries(shapes) > _MOST_ENTRIES:
                continue
            if not broken_limit(graph, Arguments(shapes)):
                found.append(shapes)
                break
            refused.append(shapes)
    return found


def _draw(
    method: TracedMethod,
    variant: Variant,
    draw: random.Random,
    sizes: tuple[int, ...],
    preference: _Preference,
    domains: Mapping[str, Any],
    turn: int,
) -> Shapes:
    named: dict[str, tuple[int, ...]] = {}

    def size(name: str, wanted: int | None = None) -> int:
        low, high = domains.get(name, (0, math.inf))
        if wanted is not None and low <= wanted <= high:
            return wanted
        ends = [int(end) for end in (low, high) if 0 < end < math.inf]
        return draw.choice([n for n in (*sizes, *ends) if low <= n <= high] or [0])

    def axes(entry: int | str) -> tuple[int, ...]:
        if isinstance(entry, int):
            return (entry,)
        if entry not in named:
            count = preference.group_rank if is_group(entry) else 1
            is_first = not any(named.values())
            wanted = [preference.batch if is_first and not axis else None for axis in range(count)]
            named[entry] = tuple(size("..." if is_group(entry) else entry, n) for n in wanted)
        return named[entry]

    shapes: Shapes = dict.fromkeys(p.name for p in method.parameters if not p.is_flag)
    for parameter in in_checking_order(method.parameters):
        name, pattern = parameter.name, parameter.pattern
        if name in variant.absent or parameter.is_flag:
            continue
        if pattern is None:
            shapes[name] = size(name)
        elif pattern.broadcasts:
            # A size of its own must usually equal another, as 1 would too, but that shows little.
            known = [n for own in named.values() for n in own]
            for entry in (x for x in pattern.entries if isinstance(x, str) and x not in named):
                named[entry] = (
                    size(entry, draw.choice(known) if known and draw.random() < 0.9 else None),
                )
            shapes[name] = _narrowed(sum(map(axes, pattern.entries), ()), pattern, turn)
        else:
            shapes[name] = sum(map(axes, pattern.entries), ())
    return shapes


def _narrowed(shape: tuple[int, ...], pattern: Pattern, turn: int) -> tuple[int, ...]:
    """In turn, the usual ways of broadcasting to a shape."""
    usual = list(shape)
    if pattern.optional_axis is not None:
        del usual[pattern.optional_axis]
    padding = tuple(n if axis in (0, len(shape) - 1) else 1 for axis, n in enumerate(shape))
    ways = padding, tuple(usual), shape, shape, tuple(usual[-2:]), tuple(usual[-1:])
    return ways[turn % len(ways)]


def size_names(method: TracedMethod, absent: Collection[str] = ()) -> set[str]:
    passed = [parameter for parameter in method.parameters if parameter.name not in absent]
    patterns = [parameter.pattern for parameter in passed if parameter.pattern]
    names = {entry for pattern in patterns for entry in pattern.entries if isinstance(entry, str)}
    sizes = {parameter.name for parameter in passed if parameter.is_size}
    return {"..." if is_group(name) else name for name in names} | sizes


def entries(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values() if isinstance(shape, tuple))


def has_no_entries(shapes: Shapes) -> bool:
    return any(isinstance(shape, tuple) and 0 in shape for shape in shapes.values())


def with_entries(choices: Iterable[Shapes]) -> list[Shapes]:
    return [shapes for shapes in choices if not has_no_entries(shapes)]


def axis_labels(pattern: Pattern, rank: int) -> list[tuple[int | str, int]]:
    """For each axis, the pattern's entry that stands for it, and its place if that is `...`."""
    in_group = rank - len(pattern.entries) + 1
    return [(x, place) for x in pattern.entries for place in range(in_group if is_group(x) else 1)]


def _broadcast_labels(
    pattern: Pattern, rank: int, known: Collection[Label]
) -> list[tuple[int | str, int]]:
    in_group = sum(name in pattern.entries and is_group(name) for name, _ in known)
    labels = axis_labels(pattern, in_group + sum(not is_group(x) for x in pattern.entries))
    if pattern.optional_axis is not None and rank < len(labels):
        del labels[pattern.optional_axis]
    return labels[max(len(labels) - rank, 0) :]


def run_time_axes(method: TracedMethod, shapes: Shapes) -> dict[Label, dict[str, list[int]]]:
    """For each run-time size, the axes of each argument that have it."""
    found: dict[Label, dict[str, list[int]]] = {}
    for parameter in in_checking_order(method.parameters):
        if (pattern := parameter.pattern) is None or (shape := shapes[parameter.name]) is None:
            continue
        if pattern.broadcasts:
            labels = _broadcast_labels(pattern, len(shape), found)
        else:
            labels = axis_labels(pattern, len(shape))
        for axis, (entry, place) in enumerate(labels):
            is_shared = pattern.broadcasts and shape[axis] == 1 and (entry, place) in found
            if isinstance(entry, str) and not is_shared:
                found.setdefault((entry, place), {}).setdefault(parameter.name, []).append(axis)
    return found


def limit_numbers(graph: Graph) -> Iterator[int]:
    """The numbers that occur in the graph's limits and in its children's fixed sizes."""
    for condition, _ in graph.requirements:
        for side in (condition.left, condition.right):
            yield from (abs(factor) for _, factor in terms_of(side))
    for node in graph.all_nodes():
        if isinstance(node, Call):
            patterns = (p.pattern for p in node.method.parameters if p.pattern)
            yield from (e for pattern in patterns for e in pattern.entries if isinstance(e, int))
            yield from limit_numbers(node.graph)
