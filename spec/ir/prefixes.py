"""The order in which `associative_scan` combines. Every backend runs this very code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

_Arrays: TypeAlias = Sequence[Any]


class Joins(NamedTuple):
    """A framework's ways to put arrays together along an axis."""

    concatenate: Callable[[list[Any], int], Any]
    alternate: Callable[[Any, Any, int], Any]  # one entry of each in turn


def prefixes(combine: Callable[..., _Arrays], xs: _Arrays, axis: int, joins: Joins) -> _Arrays:
    """Combines neighbours, scans those pairs, and fills in the rest: under 2n combinations."""

    def part(arrays: _Arrays, *bounds: int | None) -> _Arrays:
        return [x[(*[slice(None)] * (axis % len(x.shape)), slice(*bounds))] for x in arrays]

    if (length := xs[0].shape[axis]) < 2:
        return xs
    pairs = combine(*part(xs, 0, length - 1, 2), *part(xs, 1, None, 2))
    odd, count = prefixes(combine, pairs, axis, joins), (length - 1) // 2
    pieces = [part(xs, 1)]
    if count:
        leading = part(odd, count)
        even = combine(*leading, *part(xs, 2, None, 2))
        pieces.append([joins.alternate(a, b, axis) for a, b in zip(leading, even, strict=True)])
    if length % 2 == 0:
        pieces.append(part(odd, count, None))
    return [joins.concatenate([*each], axis) for each in zip(*pieces, strict=True)]
