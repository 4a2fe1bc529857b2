"""Writes a part of a buffer in place, and lends the buffer to ops for which a copy is not needed.

A corner has, for each axis that is cut, where the block starts, or else a vector of indices.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.replays import current_replay, skips_write
from isolayer.backends.runtime.setup import Model
from isolayer.backends.torch.functions import maximum_at
from isolayer.backends.torch.private import is_in_backward, is_transforming
from isolayer.backends.torch.transforms import (
    OP_LIBRARY,
    WOULD_DIFFER,
    fenced,
    is_compiling_to_run,
    snapshot,
    snapshot_once,
    warn_if_onnx,
)
from isolayer.spec.errors import SpecError

_Corner: TypeAlias = Mapping[int, Any]


def _split(corner: _Corner) -> tuple[dict[int, int], int | None]:
    """The starts that are sizes, and the axis that has a tensor, if one has."""
    fixed = {axis: x for axis, x in corner.items() if not isinstance(x, torch.Tensor)}
    return fixed, next((axis for axis in corner if axis not in fixed), None)


def _write(target: torch.Tensor, corner: _Corner, values: torch.Tensor) -> None:
    fixed, axis = _split(corner)
    for each, start in fixed.items():
        target = target.narrow(each, start, values.shape[each])
    if axis is None:
        target.copy_(values)
    elif corner[axis].ndim == 0 and _can_read(corner[axis]):
        start, length = int(corner[axis]), values.shape[axis]
        first, last = max(start, 0), min(start + length, target.shape[axis])
        if first < last:
            kept = (
                values
                if last - first == length
                else values.narrow(axis, first - start, last - first)
            )
            target.narrow(axis, first, last - first).copy_(kept)
    elif target.numel():
        places, rows = _rows(target, axis, corner[axis], values)
        target.index_copy_(axis, places, rows)


def _can_read(start: torch.Tensor) -> bool:
    """With no wait for a device, and no value that a trace would keep."""
    is_plain = type(start) is torch.Tensor and start.is_cpu
    return is_plain and not (torch.jit.is_tracing() or is_transforming())  # type: ignore[attr-defined]


def _rows(
    x: torch.Tensor, axis: int, at: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch drops no index. So each is clamped, and equal ones get equal rows."""
    size, length = x.shape[axis], values.shape[axis]
    turns, at = torch.arange(length, device=x.device), at.to(x.device)
    if at.ndim == 0:
        places = (at + turns).clamp(0, size - 1)
        sources = places - at
    else:
        at = torch.where(at < 0, at + size, at)
        places = at.clamp(0, size - 1)
        inside = torch.where(places == at, turns, -1)
        sources = maximum_at(turns.new_full((size,), -1), places, inside)[places]
    along = (..., *[None] * (x.ndim - 1 - axis))
    rows = values.detach().index_select(axis, sources.clamp(0, length - 1))
    is_written = (sources >= 0) & (sources < length)
    rows = torch.where(is_written[along], rows, x.detach().index_select(axis, places))
    return places, torch.where((sources == turns)[along], values, rows).to(x.dtype)


def updated(x: torch.Tensor, corner: _Corner, values: torch.Tensor) -> torch.Tensor:
    """A changed copy. Dynamo would lose the gradient of a write into a view of a clone."""
    fixed, axis = _split(corner)
    if fixed:
        each, start = fixed.popitem()
        others = {key: value for key, value in corner.items() if key != each}
        part = updated(x.narrow(each, start, values.shape[each]), others, values)
        return x.slice_scatter(part, each, start, start + values.shape[each])
    if axis is None:
        return values.to(x.dtype)
    if not x.numel():
        return x
    return fenced(x.index_copy(axis, *_rows(x, axis, corner[axis], values)))


def _write_once(buffer: torch.Tensor, corner: _Corner, values: torch.Tensor, refusal: str) -> None:
    if not is_in_backward():
        _write(buffer, corner, values)
    elif refusal:
        raise SpecError(refusal)


@torch.library.custom_op(f"{OP_LIBRARY}::assign_at", mutates_args=["buffer"])
def _assign_at(
    buffer: torch.Tensor,
    axes: list[int],
    starts: list[int],
    at: torch.Tensor | None,
    values: torch.Tensor,
    refusal: str,
) -> None:
    """As an op it is a fence, and can tell a checkpoint's two passes apart."""
    corner = dict(zip(axes, [*starts, at], strict=False))
    _write_once(buffer, corner, values, refusal)


def assign_at(
    buffer: torch.Tensor, corner: _Corner, values: torch.Tensor, layer: Model | None = None
) -> None:
    """`layer` is given if a result depends on the buffer, so that no call can be repeated."""
    values = values.detach()
    if not torch.compiler.is_compiling():
        if skips_write(current_replay(), id(buffer)):
            return
        refusal = f"{subject(layer)}: {WOULD_DIFFER}" if layer and is_in_backward() else ""
        _write_once(buffer, corner, values, refusal)
    elif not is_compiling_to_run() or is_transforming():
        if layer:
            warn_if_onnx(layer)
        buffer.copy_(updated(buffer, corner, values))
    else:
        fixed, axis = _split(corner)
        axes, at = ([*fixed], None) if axis is None else ([*fixed, axis], corner[axis])
        refusal = f"{subject(layer)}: {WOULD_DIFFER}" if layer else ""
        _assign_at(buffer, axes, [*fixed.values()], at, values, refusal)


def holding(x: torch.Tensor, corner: _Corner, values: torch.Tensor) -> torch.Tensor:
    """`x` has the values already. It is copied only if they need a gradient."""
    return updated(x, corner, values) if is_transforming() or _is_recorded(values) else x


def _is_recorded(*operands: torch.Tensor) -> bool:
    # `vmap` hides which tensors need a gradient.
    return torch.is_grad_enabled() and (any(x.requires_grad for x in operands) or is_transforming())


def borrow(buffer: torch.Tensor, layer: Model | None = None) -> torch.Tensor:
    """The buffer itself, unless a checkpoint or a compiled backward pass could read it again."""
    if not torch.compiler.is_compiling() and current_replay():
        return snapshot(buffer)
    if not (torch.is_grad_enabled() and is_compiling_to_run()):
        return buffer
    return snapshot_once(layer, buffer) if layer else snapshot(buffer)


def lent(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """A borrowed operand, or a copy if autograd may save it for the gradient of the others.

    With no others they are unknown, as those of a child are.
    """
    is_saved = _is_recorded(*others) if others else torch.is_grad_enabled()
    return x.clone() if is_saved and not (x.requires_grad or is_compiling_to_run()) else x
