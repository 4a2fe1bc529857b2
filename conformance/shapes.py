"""Finds real shapes and sizes that a method accepts."""

import math
import random
from collections.abc import Iterator
from typing import Any

from isolayer.spec.graph import Call, Graph, TracedMethod, Variant
from isolayer.spec.limits import broken_limit
from isolayer.spec.patterns import is_group
from isolayer.spec.shapes import Arguments
from isolayer.spec.sizes import terms_of

Shapes = dict[str, Any]  # by argument: a shape, an int for a size, or None

# Each distinct shape costs a compilation on JAX and TensorFlow, so there are only a few.
_SHAPES = 5
_ATTEMPTS = 3000
_SIZES = (1, 2, 3, 4, 5, 7, 12, 17)
_MOST_ENTRIES = 1 << 20


def admissible(method: TracedMethod, variant: Variant, seed: int) -> list[Shapes]:
    """A few different choices that meet every limit: small ones first, one with an empty batch."""
    graph, draw = method.graphs[variant], random.Random(seed)
    # A limit such as k <= n tells which sizes are worth a try.
    hinted = sorted({size for n in _numbers(graph) for size in (n, n + 1, 2 * n + 1)})
    found: list[Shapes] = []
    for attempt in range(_ATTEMPTS):
        sizes = _SIZES if attempt < _ATTEMPTS // 10 else (*_SIZES, *hinted, *hinted)
        # The number of axes in `...` goes round, so that each rank gets its turn.
        group_rank = (1, 2, 1, 0, 3)[(len(found) + attempt // 20) % 5]
        wants_empty = len(found) == _SHAPES - 1 and attempt % 4 != 3
        shapes = _draw(method, variant, draw, sizes, group_rank, wants_empty)
        is_new = shapes not in found and _entries(shapes) <= _MOST_ENTRIES
        if is_new and not broken_limit(graph, Arguments(shapes)):
            found.append(shapes)
        if len(found) == _SHAPES:
            break
    return sorted(found, key=lambda shapes: _entries(shapes) or math.inf)


def _draw(
    method: TracedMethod,
    variant: Variant,
    draw: random.Random,
    sizes: tuple[int, ...],
    group_rank: int,
    wants_empty: bool,
) -> Shapes:
    named: dict[str, tuple[int, ...]] = {}

    def axes(entry: int | str) -> tuple[int, ...]:
        if isinstance(entry, int):
            return (entry,)
        if entry not in named:
            drawn = [draw.choice(sizes) for _ in range(group_rank if is_group(entry) else 1)]
            if wants_empty and not named:
                drawn[:1] = [0]
            named[entry] = tuple(drawn)
        return named[entry]

    shapes: Shapes = {}
    for parameter in method.parameters:
        if parameter.name in variant.absent:
            shapes[parameter.name] = None
        elif parameter.pattern is None:
            shapes[parameter.name] = draw.choice(sizes)
        else:
            shapes[parameter.name] = sum(map(axes, parameter.pattern.entries), ())
    return shapes


def _entries(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values() if isinstance(shape, tuple))


def _numbers(graph: Graph) -> Iterator[int]:
    for condition, _ in graph.requirements:
        for side in (condition.left, condition.right):
            yield from (abs(factor) for _, factor in terms_of(side))
    for node in graph.all_nodes():
        if isinstance(node, Call):
            patterns = (p.pattern for p in node.method.parameters if p.pattern)
            yield from (e for pattern in patterns for e in pattern.entries if isinstance(e, int))
            yield from _numbers(node.graph)
