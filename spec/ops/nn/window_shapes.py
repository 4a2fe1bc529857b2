"""What convolution and pooling share: their options, and the shapes of their results."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import windows
from isolayer.spec.ir.shapes import Dims, TensorType, demand, show, with_rank
from isolayer.spec.ir.values import Array

# As a user gives them: one number, or one for each axis. Padding may also be a name, or pairs.
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]

_TOO_SMALL = "x is smaller than the window. Pad it."
_DEFAULTS = {"stride": 1, "padding": "valid", "dilation": 1, "groups": 1}


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def checked_steps(name: str, steps: PerAxis, count: int, least: int = 1) -> windows.Steps:
    each: list[Any] = list(steps) if isinstance(steps, list | tuple) else [steps] * count
    if len(each) != count or not all(_is_count(step, least) for step in each):
        raise SpecError(
            f"{name} is {steps!r}. Give a whole number from {least} up, "
            f"or one for each of the {count} axes."
        )
    return int(each[0]) if len(set(each)) == 1 else tuple(map(int, each))


def checked_padding(padding: Padding, count: int) -> windows.Padding:
    if isinstance(padding, str) and padding in ("valid", "same"):
        return padding
    each = padding if isinstance(padding, list | tuple) else [padding] * count
    pairs = [pair if isinstance(pair, list | tuple) else (pair, pair) for pair in each]
    are_valid = all(len(pair) == 2 and all(_is_count(n, 0) for n in pair) for pair in pairs)
    if len(pairs) != count or not are_valid:
        raise SpecError(
            f'padding is {padding!r}. Use "valid", "same", a number of cells, or for each of the '
            f"{count} axes a number or a pair (before, after)."
        )
    return tuple((int(a), int(b)) for a, b in pairs) if np.any(pairs) else "valid"


def image_shape(shape: Dims, count: int) -> Dims:
    if not 1 <= count <= 3:
        raise SpecError(f"the window has {count} axes. Give it 1, 2 or 3.")
    message = (
        f"x has shape {show(shape)}, but a window of {count} axes needs {count + 2}: "
        "the batch first, and the channels last."
    )
    return with_rank(shape, count + 2, message)


def result_sizes(
    sizes: Dims, reach: Sequence[int], stride: windows.Steps, padding: windows.Padding
) -> Dims:
    results = []
    for axis, step in enumerate(windows.for_each_axis(stride, len(reach))):
        if isinstance(padding, str):
            added = reach[axis] - 1 if padding == "same" else 0
        else:
            added = sum(padding[axis])
        least = max(reach[axis] - added, 1)
        demand(sizes[axis] >= least, _TOO_SMALL if least > 1 else "x has no cells. Give it some.")
        results.append((sizes[axis] + added - reach[axis] + step) // step)
    return tuple(results)


def padded(
    x: Array,
    reach: Sequence[int],
    stride: windows.Steps,
    padding: windows.Padding,
    value: float = 0,
) -> tuple[Array, tuple[slice, ...], Dims]:
    """A NumPy image with its padding, the slices that undo that, and the result's sizes."""
    sizes = x.shape[1:-1]
    cells = windows.padding_cells(sizes, reach, stride, padding)
    inside = [slice(before, before + size) for (before, _), size in zip(cells, sizes, strict=True)]
    wider = np.pad(x, [(0, 0), *cells, (0, 0)], constant_values=value)
    return wider, (slice(None), *inside), result_sizes(sizes, reach, stride, padding)


def runtime_call(start: str) -> Callable[..., str]:
    """A spelling that ends the call with those options that are not the defaults."""

    def spelling(*operands: object, **options: object) -> str:
        given = [f"{k}={k}" for k, usual in _DEFAULTS.items() if options.get(k, usual) != usual]
        return f"{', '.join([start, *given])})"

    return spelling


def convolution_call(start: str) -> Callable[..., str]:
    """Always gives the stride and the padding, so that layers that differ in them share a class."""

    def spelling(*operands: TensorType, stride: object, padding: object, **options: Any) -> str:
        axes = len((operands[1] if operands else options["weight"]).shape) - 2
        cells = tuple((0, 0) for _ in range(axes)) if padding == "valid" else "padding"
        return runtime_call(f"{start}, stride=stride, padding={cells}")(**options)

    return spelling
