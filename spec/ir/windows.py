"""The geometry of a window that slides over the axes between the batch and the channels."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

Steps: TypeAlias = int | tuple[int, ...]
# "valid", "same", or the cells to add before and after on each axis.
Padding: TypeAlias = str | tuple[tuple[int, int], ...]


def for_each_axis(steps: Steps, count: int) -> tuple[int, ...]:
    return (steps,) * count if isinstance(steps, int) else steps


def spans(window: Sequence[int], dilation: Steps) -> list[int]:
    gaps = for_each_axis(dilation, len(window))
    return [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]


def padding_cells(
    sizes: Sequence[Any], reach: Sequence[int], stride: Steps, padding: Padding
) -> list[tuple[Any, Any]]:
    """With "same" there is one result for each stride, and any odd cell goes at the end."""
    if not isinstance(padding, str):
        return list(padding)
    if padding == "valid":
        return [(0, 0)] * len(reach)
    cells = []
    for size, span, step in zip(sizes, reach, for_each_axis(stride, len(reach)), strict=True):
        total = max(span - 1 - (size - 1) % step, 0)
        cells.append((total // 2, total - total // 2))
    return cells


def taps(
    window: Sequence[int], counts: Sequence[int], stride: Steps, dilation: Steps = 1
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each place in the window, and the slices of the input that it visits as it slides."""
    steps, gaps = for_each_axis(stride, len(window)), for_each_axis(dilation, len(window))
    for place in itertools.product(*map(range, window)):
        cuts = (
            slice(at * gap, at * gap + count * step, step)
            for at, gap, count, step in zip(place, gaps, counts, steps, strict=True)
        )
        yield place, (slice(None), *cuts)
