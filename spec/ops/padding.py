"""`pad`: more cells at the ends of axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import around, demand
from isolayer.spec.ir.sizes import Extent, Size
from isolayer.spec.ops.concatenation import concat
from isolayer.spec.ops.creation import arange, full
from isolayer.spec.ops.elementwise.piecewise import clip, maximum, minimum
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.indexing import GATHER
from isolayer.spec.ops.record import Operand, as_tensor, errors_of, trial
from isolayer.spec.tensor import Tensor

_Widths: TypeAlias = Extent | Sequence[Extent]  # for both ends, or (before, after)


def _reflected(places: Tensor, size: Extent) -> Tensor:
    period = maximum(2 * size - 2, 1)
    return minimum(places % period, -places % period)


# For places before and after an axis of this size, the cells that they repeat.
_SOURCES: dict[str, Callable[[Tensor, Extent], Tensor]] = {
    "edge": lambda places, size: clip(places, 0, size - 1),
    "reflect": _reflected,
    "symmetric": lambda places, size: minimum(places % (2 * size), (-1 - places) % (2 * size)),
    "wrap": lambda places, size: places % size,
}


def _trial(x: Tensor) -> tuple[Tensor, ...]:
    return pad(x, {0: (1, 2)}, 5), *(pad(x, {0: (1, 4), -1: (2, 0)}, mode=k) for k in _SOURCES)


@fused(trial(_trial, "m ... n"), takes_complex=True)
def _repeated_cells(x: Tensor, *, start: Extent, stop: Extent, axis: int, mode: str) -> Tensor:
    size = around(x.type.shape, axis)[1]
    demand(size >= 1, f'an empty axis has no cell for mode="{mode}" to repeat. Give it one.')
    return GATHER(x, _SOURCES[mode](arange(stop - start) + start, size), axis=axis)


def pad(
    x: Operand,
    pad_width: _Widths | Sequence[_Widths] | Mapping[int, _Widths],
    constant_values: Operand = 0,
    *,
    mode: str = "constant",
) -> Tensor:
    """Pads both ends of each axis, with a constant or with the axis's own cells.

    `pad_width` is a number, a pair (before, after), a pair for each axis, or a dict by axis. The
    modes are NumPy's: "constant", "edge", "reflect", "symmetric" and "wrap".

    >>> run(lambda: ops.pad([1, 2], (1, 2)))
    array([0, 1, 2, 0, 0])
    >>> run(lambda: ops.pad([1, 2, 3], (2, 1), mode="reflect"))
    array([3, 2, 1, 2, 3, 2])
    """
    with errors_of("pad"):
        x = as_tensor(x)
        if isinstance(constant_values, str):  # where NumPy has its mode
            mode, constant_values = constant_values, 0
        if mode not in ("constant", *_SOURCES):
            raise SpecError(f"there is no mode {mode!r}. Use constant, {', '.join(_SOURCES)}.")
        if mode != "constant" and not (type(constant_values) is int and constant_values == 0):
            raise SpecError(f"mode={mode!r} has no use for constant_values. Leave one out.")
        for axis, widths in _widths_by_axis(x, pad_width).items():
            x = _padded(x, axis, widths, constant_values, mode)
        return x


def _padded(x: Tensor, axis: int, widths: Any, constant: Operand, mode: str) -> Tensor:
    pair = widths if isinstance(widths, list | tuple) else (widths, widths)
    if len(pair) != 2:
        raise SpecError(
            f"the widths {pair} are not a pair (before, after). "
            "Give them by axis, as in {1: (1, 1), 2: (1, 1)}."
        )
    (low, high), (before, size, after) = pair, around(x.type.shape, axis)

    def border(start: Extent, width: Extent) -> list[Tensor]:
        if (width == 0) is True:
            return []
        if mode == "constant":
            return [full((*before, width, *after), constant, x.dtype)]
        demand(width >= 0, "a width is negative. To crop, take a slice.")
        return [_repeated_cells(x, start=start, stop=start + width, axis=axis, mode=mode)]

    return concat([*border(-low, low), x, *border(size, high)], axis)


def _widths_by_axis(x: Tensor, widths: Any) -> Mapping[int, Any]:
    if isinstance(widths, Mapping):
        return widths
    if isinstance(x.ndim, Size):
        raise SpecError("the shape has `...`. Give the widths by axis, as in {-1: (1, 0)}.")
    if not isinstance(widths, list | tuple) or not any(isinstance(w, list | tuple) for w in widths):
        return dict.fromkeys(range(x.ndim), widths)
    if len(widths) != x.ndim:
        raise SpecError(f"it got {len(widths)} pairs of widths for {x.type}. Give one each.")
    return dict(enumerate(widths))
